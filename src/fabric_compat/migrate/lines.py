"""Compare two texts line by line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

_TODO_LINE = re.compile(r"\s*#( TODO\(FC|   )")


def split_lines(text: str) -> list[str]:
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def restore_lines(original: str, generated: str, edited: str) -> str:
    """Return `edited` with the spelling of `original` in each line that the edit of `generated` has left alone.

    LibCST does not give every file back as it was. It drops the space in `except Error :`, for example.
    """
    old, plain, new = map(split_lines, (original, generated, edited))
    if len(old) == len(plain):
        for start, first, size in difflib.SequenceMatcher(None, plain, new, autojunk=False).get_matching_blocks():
            new[first : first + size] = old[start : start + size]
    return "".join(new)


def renumber_lines(numbers: Sequence[int], old: str, new: str) -> list[int]:
    """Return the numbers that these lines of the old code have in the new."""
    if not numbers:
        return []
    before = split_lines(old)
    known = set(before)
    kept = {at: line for at, line in enumerate(split_lines(new), 1) if line in known or not _TODO_LINE.match(line)}
    # A line that an edit has only indented is the same line.
    bare, now = ([line.strip() for line in lines] for lines in (before, list(kept.values())))
    moved: dict[int, int] = {}
    places = list(kept)
    for _, start, end, first, last in difflib.SequenceMatcher(
        None, bare, now, autojunk=len(before) > 1000
    ).get_opcodes():
        # Counted from the end of its block, because helpers are put above a statement.
        moved |= {line: max(last - (end - line), first + 1) for line in range(start + 1, end + 1)}
    return [places[min(moved.get(number, number), len(places)) - 1] for number in numbers]
