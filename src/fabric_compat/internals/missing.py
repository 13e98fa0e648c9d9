"""The error for a private name that the installed version of a library lacks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def explain_missing_name(distribution: str, *, needed_for: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the feature, the library and its version."""
    try:
        yield
    except ImportError as error:
        from importlib.metadata import version

        raise ImportError(
            f"{needed_for} needs a private name that {distribution} {version(distribution)} lacks ({error}). "
            f"Install a version of {distribution} that fabric-compat is tested with; see docs/project/support.md."
        ) from error
