"""Warn of each bridge once, at the line of the program that used it."""

from __future__ import annotations

import mmap
from types import FrameType

from fabric_compat.bridges.callers import find_program
from fabric_compat.bridges.table import Bridge

_reported: set[tuple[str, str]] = set()
# The same set as text in shared memory. A loader forks new workers for each epoch, and each would warn again.
_reported_by_forks = mmap.mmap(-1, 2**16)


def report_use(bridge: Bridge, frame: FrameType) -> None:
    """Warn that the code in `frame` has used a bridge."""
    warn_once(bridge.format_code(), bridge.old, bridge.use, frame)


def warn_once(code: str, old: str, use: str, frame: FrameType) -> None:
    """Warn at the nearest line of the program above `frame`, unless this code has been given for `old` already."""
    if (code, old) in _reported:
        return
    from fabric_compat.diagnostics.notes import Note
    from fabric_compat.diagnostics.warning import is_rank_zero, warn_at

    _reported.add((code, old))
    entry = f"{code} {old}\n".encode()
    if not is_rank_zero() or _reported_by_forks.find(entry, 0) >= 0:
        return
    end = _reported_by_forks.find(b"\0", 0)
    if end + len(entry) < len(_reported_by_forks):
        _reported_by_forks[end : end + len(entry)] = entry
    warn_at(find_program(frame), Note(code, old, use))
