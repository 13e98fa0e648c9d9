"""A notebook's code cells as one module. Writing it back touches only the `source` of the cells that changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_BOUNDARY = "__next_cell__\n"
_SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')
# Lines for IPython become a statement that keeps the block around them valid.
_MASK = "pass  # for IPython: "
_MAGIC = re.compile(
    r"^([ \t]*)((?:[\w, ]+= *)?(?:!(?!=)|%%?[a-zA-Z]).*(?:(?<=\\)\n.*)*|\?*[\w.]+\?+[ \t]*$)", re.MULTILINE
)
_MASKED = re.compile(f"{_MASK}(.*)")
_NOT_PYTHON = re.compile(r"\s*%%(?!(time|timeit|capture|prun)\b)")


@dataclass(frozen=True)
class _Cell:
    number: int
    # Where the JSON value of its source is in the file.
    start: int
    end: int
    value: str | list[str]

    @property
    def source(self) -> str:
        return "".join(self.value)

    @property
    def code(self) -> str:
        return _MAGIC.sub(lambda found: f"{found[1]}{_MASK}{json.dumps(found[2])}", self.source) + "\n"


@dataclass(frozen=True)
class Notebook:
    text: str
    cells: tuple[_Cell, ...]
    # For each line of `code`, the line of the file that holds it.
    file_lines: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Notebook:
        try:
            listed = json.loads(text)["cells"]
            cells = tuple(_code_cells(text, listed))
        except (KeyError, TypeError, AttributeError, StopIteration, RuntimeError):
            raise ValueError("it is not a notebook of format 4") from None
        except ValueError as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        return cls(text, cells, tuple(_file_lines(text, cells)))

    @property
    def code(self) -> str:
        return _BOUNDARY.join(cell.code for cell in self.cells)

    def place_of(self, line: int) -> tuple[int, int]:
        """The number of the code cell that has this line of `code`, and of the line in it."""
        for cell in self.cells:
            if line <= (size := cell.code.count("\n") + 1):
                break
            line -= size
        return cell.number, line

    def text_with(self, code: str) -> str:
        text, parts = self.text, re.split(rf"^{_BOUNDARY.strip()}\r?\n", code, flags=re.MULTILINE)
        for cell, part in reversed(list(zip(self.cells, parts, strict=True))):
            if part != cell.code:
                source = _MASKED.sub(lambda found: json.loads(found[1]), part.removesuffix("\n"))
                text = text[: cell.start] + _written_like(text[cell.start : cell.end], source) + text[cell.end :]
        return text


def _code_cells(text: str, listed: list[dict[str, object]]) -> Iterator[_Cell]:
    decoder, position, number = json.JSONDecoder(), 0, 0
    for cell in listed:
        while True:  # Metadata and outputs may have a key of the same name.
            key = next(_SOURCE_KEY.finditer(text, position))
            value, position = decoder.raw_decode(text, key.end())
            if value == cell["source"]:
                break
            position = key.end()
        number += cell["cell_type"] == "code"
        if cell["cell_type"] == "code" and not _NOT_PYTHON.match("".join(value)):
            yield _Cell(number, key.end(), position, value)


def _file_lines(text: str, cells: tuple[_Cell, ...]) -> Iterator[int]:
    line, position = 1, 0
    for cell in cells:
        line, position = line + text.count("\n", position, cell.start), cell.start
        last = line + text.count("\n", cell.start, cell.end)
        yield from (min(line + 1 + index, last) for index in range(cell.code.count("\n") + 1))


def _written_like(old: str, source: str) -> str:
    def written(value: object) -> str:
        return json.dumps(value, ensure_ascii=old.isascii())

    if old.startswith('"'):
        return written(source)
    lines = re.findall(r"[^\n]*\n|[^\n]+", source)
    before, after = re.findall(r"\[(\s*)", old)[0], old[len(old[:-1].rstrip()) : -1]
    return f"[{before}{f',{before}'.join(map(written, lines))}{after}]"
