"""Showing notes as warnings: at the user's line, on rank zero, under the standard filters."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any, cast

from fabric_compat.diagnostics.notes import Note

Filter = tuple[str, Any, type[Warning], Any, int]

_LIBRARIES = frozenset(
    {
        "fabric_compat",
        "lightning",
        "lightning_fabric",
        "lightning_utilities",
        "pytorch_lightning",
        "torch",
        "contextlib",
    }
)
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
_PYTHONS_OWN_FILTER = ("default", None, DeprecationWarning, "__main__", 0)


class LiteDeprecationWarning(DeprecationWarning):
    """An old spelling or behaviour. The message starts with its code and ends with the replacement."""


LiteDeprecationWarning.__module__ = "fabric_compat"

_OUR_DEFAULT: Filter = ("default", None, LiteDeprecationWarning, None, 0)
_ACTIONS = ("default", "always", "ignore", "module", "once", "error")
_CATEGORIES: dict[str, type[Warning]] = {
    "": Warning,
    "Warning": Warning,
    "DeprecationWarning": DeprecationWarning,
    "fabric_compat.LiteDeprecationWarning": LiteDeprecationWarning,
}


def warn(*notes: Note) -> None:
    if not is_rank_zero():
        return
    _show_by_default()
    for note in dict.fromkeys(notes):
        if note.warns:
            warnings.warn(str(note), LiteDeprecationWarning, stacklevel=_depth_of_user_code())


def warn_at(frame: FrameType, note: Note) -> None:
    """Show a note as a warning about the line that `frame` is running."""
    _show_by_default()
    module, registry = frame.f_globals.get("__name__"), frame.f_globals.setdefault("__warningregistry__", {})
    file = frame.f_code.co_filename
    warnings.warn_explicit(str(note), LiteDeprecationWarning, file, frame.f_lineno, str(module), registry)


def warn_on_rank_zero(message: str) -> None:
    """Issue a `UserWarning` at the user's line, on rank zero only. Filters for old spellings do not hide it."""
    if is_rank_zero():
        warn_user(message)


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue any warning at the user's line, on this rank. Use it in place of `warnings.warn` with a `stacklevel`."""
    warnings.warn(message, category, stacklevel=_depth_of_user_code())


def is_rank_zero() -> bool:
    if any(os.environ.get(name, "0") not in ("", "0") for name in _RANK_VARIABLES):
        return False
    # A custom cluster environment sets no variable that we know, but it does tell Lightning.
    rank_zero = sys.modules.get("lightning_utilities.core.rank_zero")
    return rank_zero is None or getattr(rank_zero.rank_zero_only, "rank", 0) == 0


def _depth_of_user_code() -> int:
    depth = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    return depth


def _show_by_default() -> None:
    """Python hides a DeprecationWarning outside `__main__`. Lift that rule only, so every filter of the user's wins."""
    filters = cast("list[Filter]", warnings.filters)
    if _PYTHONS_OWN_FILTER in filters and _OUR_DEFAULT not in filters:
        filters.insert(filters.index(_PYTHONS_OWN_FILTER), _OUR_DEFAULT)
        _apply_options(filters)


def _apply_options(filters: list[Filter]) -> None:
    """Python parses `-W error::fabric_compat.LiteDeprecationWarning` before it can import us, and gives up on it.

    Put each such filter where Python would have: a later option wins over an earlier one, and the program over both.
    """
    outranked = [_OUR_DEFAULT[:3]]
    for parsed in filter(None, map(_filter_of_option, sys.warnoptions)):
        if parsed[2] is LiteDeprecationWarning:
            filters.insert(next(place for place, each in enumerate(filters) if each[:3] in outranked), parsed)
        outranked.append(parsed[:3])


def _filter_of_option(option: str) -> Filter | None:
    """Read `action:message:category:module:line`, if it is valid and its category includes ours."""
    prefix, message, category, module, line, *extra = (each.strip() for each in f"{option}::::".split(":"))
    action = "always" if prefix == "all" else next((each for each in _ACTIONS if each.startswith(prefix)), None)
    if action is None or category not in _CATEGORIES or any(extra) or not (line or "0").isdecimal():
        return None
    starts = re.compile(re.escape(message), re.IGNORECASE) if message else None
    place = re.compile(rf"{re.escape(module)}\Z") if module else None
    return action, starts, _CATEGORIES[category], place, int(line or 0)


def export_filters() -> list[Filter]:
    """The filters that decide about our warnings, narrowed to them, for a spawned process to adopt."""
    _show_by_default()
    return [
        (action, message, LiteDeprecationWarning, module, line)
        for action, message, category, module, line in warnings.filters
        if issubclass(LiteDeprecationWarning, category)
    ]


def install_filters(filters: Iterable[Filter]) -> None:
    cast("list[Filter]", warnings.filters)[:0] = filters
