"""A notebook's code cells as modules. Writing it back touches only the `source` of the cells that changed."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fabric_compat.migrate.project.magics import mask_cell, mask_magics, unmask_magics

_BOUNDARY = "__next_cell__\n"
_SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)\n?")
_RUN_PYTHON = ("capture", "prun", "time", "timeit")
_WRITTEN_SCRIPT = re.compile(r"\s*(?:(?:-a|--append)\s+)?[\"']?(.+\.py)[\"']?\s*")


@dataclass(frozen=True, eq=False)
class Cell:
    number: int
    # Where the JSON value of its source is in the file: as offsets, and as lines.
    start: int
    end: int
    first_line: int
    last_line: int
    # The line of a cell magic such as `%%time`, and the rest.
    head: str
    body: str

    @cached_property
    def python(self) -> str | None:
        return mask_magics(self.body)

    @cached_property
    def code(self) -> str:
        return (mask_cell(self.body) if self.python is None else self.python) + "\n"


class CellModule:
    """The cells that run in one namespace: those of the notebook itself, or those that `%%writefile` puts in a file."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells

    @cached_property
    def code(self) -> str:
        return _BOUNDARY.join(cell.code for cell in self.cells)

    @cached_property
    def places(self) -> list[tuple[Cell, int]]:
        """For each line of `code`, its cell and its number in that cell."""
        return [
            (cell, cell.head.count("\n") + index)
            for cell in self.cells
            for index in range(1, cell.code.count("\n") + 2)
        ]

    def split_code(self, code: str) -> dict[Cell, str]:
        """Return the new source of each cell that `code` changes."""
        parts = re.split(rf"^{_BOUNDARY.strip()}\r?\n", code, flags=re.MULTILINE)
        return {
            cell: cell.head + unmask_magics(part.removesuffix("\n"))
            for cell, part in zip(self.cells, parts, strict=True)
            if part != cell.code
        }


def read_modules(text: str) -> dict[str, CellModule]:
    """Return the notebook's own module under the empty name, and each script that it writes under its file name."""
    cells: dict[str, list[Cell]] = defaultdict(list)
    try:
        for name, cell in _read_cells(text, json.loads(text)["cells"]):
            cells[name].append(cell)
    except (KeyError, TypeError, AttributeError, StopIteration, RuntimeError):
        raise ValueError("it is not a notebook of format 4") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    return {name: CellModule(group) for name, group in cells.items()}


def _read_cells(text: str, listed: list[dict[str, str]]) -> Iterator[tuple[str, Cell]]:
    decoder, position, number, line = json.JSONDecoder(), 0, 0, 1
    for cell in listed:
        previous = position
        while True:  # Metadata and outputs may have a key of the same name.
            start = next(_SOURCE_KEY.finditer(text, position)).end()
            value, position = decoder.raw_decode(text, start)
            if value == cell["source"]:
                break
            position = start
        first_line = line + text.count("\n", previous, start)
        line = first_line + text.count("\n", start, position)
        if cell["cell_type"] == "code":
            number, source = number + 1, "".join(value)
            magic = _CELL_MAGIC.match(source)
            script = _WRITTEN_SCRIPT.fullmatch(magic[2]) if magic and magic[1] in ("writefile", "file") else None
            if magic is None or script or magic[1] in _RUN_PYTHON:
                head = magic[0] if magic else ""
                found = Cell(number, start, position, first_line, line, head, source[len(head) :])
                yield script[1] if script else "", found


def replace_sources(text: str, sources: Mapping[Cell, str]) -> str:
    """Return the notebook's text with new sources in these cells."""
    pieces, position = [], 0
    for cell in sorted(sources, key=lambda cell: cell.start):
        pieces += [text[position : cell.start], _write_like(text[cell.start : cell.end], sources[cell])]
        position = cell.end
    return "".join(pieces) + text[position:]


def _write_like(old: str, source: str) -> str:
    def write(value: object) -> str:
        return json.dumps(value, ensure_ascii=old.isascii())

    if old.startswith('"'):
        return write(source)
    lines = re.findall(r"[^\n]*\n|[^\n]+", source)
    before, after = re.findall(r"\[(\s*)", old)[0], old[len(old[:-1].rstrip()) : -1]
    return f"[{before}{f',{before}'.join(map(write, lines))}{after}]"
