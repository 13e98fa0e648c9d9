"""Format findings."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from fabric_compat.config.project import format_path
from fabric_compat.diagnostics.notes import MESSAGES

# These places behave after a migration as they did before it, so they get no TODO and are not left to do.
ADVICE = ("FC532", "FC534")


@dataclass(frozen=True, order=True)
class Line:
    path: Path
    line: int
    column: int
    code: str
    message: str
    is_fixable: bool
    # In a notebook, `line` counts the lines of the JSON file, and this those of the code.
    code_line: int = field(default=0, compare=False)

    @property
    def is_advice(self) -> bool:
        return self.code in ADVICE

    @property
    def is_left(self) -> bool:
        """Whether a migration leaves it to be done by hand."""
        return not (self.is_fixable or self.is_advice)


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


def as_sarif(lines: Sequence[Line]) -> Iterator[str]:
    """Yield a SARIF 2.1.0 log, which code review tools show beside the lines."""
    codes = sorted({line.code for line in lines})
    summaries = {code: MESSAGES.get(code, code).partition(" Use {new}")[0] for code in codes}
    rules = [
        {"id": code, "shortDescription": {"text": summary.format(old="...", new="").strip()}}
        for code, summary in summaries.items()
    ]
    results = [
        {
            "ruleId": line.code,
            "ruleIndex": codes.index(line.code),
            "level": "note" if line.is_advice else "warning",
            "message": {"text": f"{line.message} [{_how(line)}]"},
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": _format_uri(line.path)},
                        "region": {"startLine": line.line, "startColumn": line.column},
                    }
                }
            ],
        }
        for line in lines
    ]
    tool = {"driver": {"name": "fabric-compat", "rules": rules}}
    run = {"tool": tool, "columnKind": "unicodeCodePoints", "results": results}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    yield json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _format_uri(path: Path) -> str:
    if not path.is_relative_to(Path.cwd()):
        return path.as_uri()
    return quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))


FORMATS = {"text": as_text, "json": as_json, "github": as_github, "sarif": as_sarif}


def _how(line: Line) -> str:
    return "automatic" if line.is_fixable else "advice" if line.is_advice else "by hand"
