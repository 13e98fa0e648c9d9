"""Format findings and diffs."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fabric_compat.config.files import LOCK_FILES, REQUIREMENT_FILES, find_lightning_pins
from fabric_compat.config.project import Pin, escape, find_nearest_pins, read_setting
from fabric_compat.diagnostics.notes import Note

_TODO_LINE = re.compile(r'[\s"]*#( TODO\(FC|   )')


@dataclass(frozen=True, order=True)
class Line:
    path: Path
    line: int
    column: int
    code: str
    message: str
    is_fixable: bool


def format_path(path: Path) -> str:
    relative = os.path.relpath(path)
    return escape(path if relative.startswith("..") else relative)


def as_text(lines: Sequence[Line]) -> Iterator[str]:
    for line in lines:
        yield f"{format_path(line.path)}:{line.line}:{line.column} {line.code} {line.message} [{_how(line)}]"


def as_json(lines: Sequence[Line]) -> Iterator[str]:
    fields = (
        {
            "file": format_path(line.path),
            "line": line.line,
            "column": line.column,
            "code": line.code,
            "message": line.message,
            "fixable": line.is_fixable,
        }
        for line in lines
    )
    yield json.dumps(list(fields), indent=2)


def as_github(lines: Sequence[Line]) -> Iterator[str]:
    def escaped(text: str, special: str) -> str:
        return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", text)

    for line in lines:
        place = f"file={escaped(format_path(line.path), ':,')},line={line.line},col={line.column},title={line.code}"
        yield f"::warning {place}::{escaped(f'{line.message} [{_how(line)}]', '')}"


FORMATS = {"text": as_text, "json": as_json, "github": as_github}


def _how(line: Line) -> str:
    return "automatic" if line.is_fixable else "by hand"


def _split(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def diff(path: Path, old: str, new: str) -> str:
    lines = difflib.unified_diff(_split(old), _split(new), f"a/{format_path(path)}", f"b/{format_path(path)}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def renumber_lines(lines: Sequence[Line], old: str, new: str) -> list[Line]:
    """Return the same findings with the line numbers that they have in the new text."""
    before = set(_split(old))
    kept = {number: line for number, line in enumerate(_split(new), 1) if line in before or not _TODO_LINE.match(line)}
    blocks = difflib.SequenceMatcher(None, _split(old), list(kept.values()), autojunk=False).get_opcodes()
    numbers = list(kept)

    def moved(line: int) -> int:
        # Counted from the end of its block, because helpers are put above a statement.
        return next(
            (max(last - (end - line), first + 1) for _, start, end, first, last in blocks if start < line <= end), line
        )

    return [replace(line, line=numbers[min(moved(line.line), len(numbers)) - 1]) for line in lines]


def find_stale_pins(folders: Sequence[Path]) -> list[Line]:
    """Return the pins that would install Lightning 1.x again."""
    found = {(pin.path, pin.line): pin for folder in folders for pin in _find_pins(folder)}
    pins = [pin for pin in found.values() if _keeps_out_2(pin) and not _is_our_setting(pin)]
    notes = {pin: Note("FC570", pin.specifier, "`lightning>=2.6` once the code is migrated") for pin in pins}
    return sorted(Line(pin.path, pin.line, 1, note.code, note.message, False) for pin, note in notes.items())


def _find_pins(folder: Path) -> list[Pin]:
    others = (pin for kind in (LOCK_FILES, REQUIREMENT_FILES) for pin in find_lightning_pins(kind, [folder]))
    return [*others, *find_nearest_pins(folder)]


def _is_our_setting(pin: Pin) -> bool:
    return read_setting("lightning", pin.path.parent) == (pin.specifier, pin.path)


def _keeps_out_2(pin: Pin) -> bool:
    try:
        return not any(pin.admits(f"2.{minor}.{patch}") for minor in range(20) for patch in range(12))
    except ValueError:  # A pin that cannot be read was reported when the release was chosen, unless one was named.
        return False
