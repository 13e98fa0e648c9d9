"""Limit a bridge to the versions of its library that need it."""

from __future__ import annotations

import re
import sys

from fabric_compat.bridges.table import Predicate


def limit_to_version(library: str, first: tuple[int, int], when: Predicate) -> Predicate:
    """Return `when`, but false where the imported library is older than `first` and still accepts the call.

    `check` imports no library, so it reports the call whichever version is installed.
    """

    def is_refused(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        if not when(args, kwargs):
            return False
        version = getattr(sys.modules.get(library), "__version__", None)
        return version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) >= first

    return is_refused


def never(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return false. A function whose bridge has this predicate is not replaced, and so loses no speed."""
    return False


def limit_to_python(first: tuple[int, int], when: Predicate) -> Predicate:
    """Return `when` from this version of Python on, and `never` before it."""
    return when if sys.version_info >= first else never
