"""Show notes as warnings: at the user's line, on rank zero, and under Python's standard filters."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import cast

from fabric_compat.diagnostics.notes import Note
from fabric_compat.utils import patches

Filter = tuple[str, re.Pattern[str] | str | None, type[Warning], re.Pattern[str] | str | None, int]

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
    """A warning about an old spelling or behaviour.

    The message starts with a code such as FC101 and ends with the replacement. Python's warning filters apply.

    Example::

        warnings.filterwarnings("ignore", message="FC101", category=LiteDeprecationWarning)
    """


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
            warnings.warn(str(note), LiteDeprecationWarning, stacklevel=_find_user_stacklevel())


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
    warnings.warn(message, category, stacklevel=_find_user_stacklevel())


def is_rank_zero() -> bool:
    if any(os.environ.get(name, "0") not in ("", "0") for name in _RANK_VARIABLES):
        return False
    # A custom cluster environment sets no variable that we know, but it does tell Lightning.
    rank_zero = sys.modules.get("lightning_utilities.core.rank_zero")
    return rank_zero is None or getattr(rank_zero.rank_zero_only, "rank", 0) == 0


def _find_user_stacklevel() -> int:
    depth = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    return depth


def _show_by_default() -> None:
    """Lift Python's rule that hides a `DeprecationWarning` outside `__main__`. The user's own filters still win."""
    filters = cast("list[Filter]", warnings.filters)
    if _PYTHONS_OWN_FILTER in filters and _OUR_DEFAULT not in filters:
        _insert_filter(filters.index(_PYTHONS_OWN_FILTER), _OUR_DEFAULT)
        _apply_options(filters)


def _insert_filter(index: int, new_filter: Filter) -> None:
    filters = cast("list[Filter]", warnings.filters)
    filters.insert(index, new_filter)
    patches.WARNING_FILTERS.record(lambda: filters.remove(new_filter) if new_filter in filters else None)


def _apply_options(filters: list[Filter]) -> None:
    """Apply `-W` options that name our category, which Python skips because it parses them before it can import us.

    Each filter goes where Python would have put it: a later option wins over an earlier one, and the program over both.
    """
    outranked = [_OUR_DEFAULT[:3]]
    for parsed in filter(None, map(_parse_option, sys.warnoptions)):
        if parsed[2] is LiteDeprecationWarning:
            _insert_filter(next(place for place, entry in enumerate(filters) if entry[:3] in outranked), parsed)
        outranked.append(parsed[:3])


def _parse_option(option: str) -> Filter | None:
    """Parse `action:message:category:module:line`. Return `None` if it is invalid or does not cover our category."""
    prefix, message, category, module, line, *extra = (field.strip() for field in f"{option}::::".split(":"))
    action = "always" if prefix == "all" else next((action for action in _ACTIONS if action.startswith(prefix)), None)
    if action is None or category not in _CATEGORIES or any(extra) or not (line or "0").isdecimal():
        return None
    starts = re.compile(re.escape(message), re.IGNORECASE) if message else None
    place = re.compile(rf"{re.escape(module)}\Z") if module else None
    return action, starts, _CATEGORIES[category], place, int(line or 0)


def export_filters() -> list[Filter]:
    """Return the filters that apply to our warnings, narrowed to our category, for a spawned process to install."""
    _show_by_default()
    return [
        (action, message, LiteDeprecationWarning, module, line)
        for action, message, category, module, line in warnings.filters
        if issubclass(LiteDeprecationWarning, category)
    ]


def install_filters(filters: Iterable[Filter]) -> None:
    for index, new_filter in enumerate(filters):
        _insert_filter(index, new_filter)
