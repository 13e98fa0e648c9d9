"""Raise configuration errors as the type that the program's release raised, since the program may catch that type."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from lightning.fabric.utilities.exceptions import MisconfigurationException

from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.old_error_types import get_old_type
from fabric_compat.utils.classes import make_subclass

_BUILTINS = (ValueError, TypeError, RuntimeError, ModuleNotFoundError, ImportError)


class UnsupportedStrategyError(TypeError, NotImplementedError):
    """A strategy object has no translation. 1.8 and 1.9 raised `NotImplementedError` for it."""


@contextmanager
def convert_errors(release: Release) -> Iterator[None]:
    """Convert an error that the block raises to the type that `release` used for it."""
    try:
        yield
    except (*_BUILTINS, MisconfigurationException) as error:
        builtin = next((kind for kind in _BUILTINS if isinstance(error, kind)), None)
        old_type = get_old_type(error) if release.keeps_old_error_types else None
        if old_type == "NotImplementedError":
            builtin = UnsupportedStrategyError
        if builtin is not None and release.errors == "builtin" and old_type != "MisconfigurationException":
            if old_type is None:
                raise
            raise builtin(str(error)).with_traceback(error.__traceback__) from None
        kind = None if release.errors == "misconfiguration" else builtin
        kind = kind or (ValueError if release.errors == "both" else None)
        raise _misconfiguration(kind, str(error)).with_traceback(error.__traceback__) from None


def _misconfiguration(builtin: type | None, message: str) -> Exception:
    """Return a `MisconfigurationException` that is also a `builtin`. Users' pickles name this function."""
    return _make_error_class(builtin)(message)


@cache
def _make_error_class(builtin: type | None) -> type[Exception]:
    # Each copy of Lightning has its own class, and the program may have imported either.
    other_copy = import_module("lightning_fabric.utilities.exceptions").MisconfigurationException
    bases = (MisconfigurationException, other_copy, *([builtin] if builtin else []))
    return make_subclass(
        "MisconfigurationException",
        bases,
        module="fabric_compat",
        reduce=lambda error: (_misconfiguration, (builtin, str(error))),
    )
