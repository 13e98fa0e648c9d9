"""A file as the Python modules that it holds, and the way back to its bytes."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fabric_compat.migrate.project.notebook import CellModule, read_modules, replace_sources

MAX_FILE_BYTES = 500 * 2**20
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_COOKIE = re.compile(rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")


@dataclass(frozen=True, eq=False)
class TextFile:
    """A file's text, with what it takes to encode it again."""

    path: Path
    mark: bytes
    encoding: str
    text: str

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding)

    @cached_property
    def documents(self) -> list[Document]:
        """The Python modules in the file. A notebook has one of its own, and one for each script that it writes."""
        if self.path.suffix.lower() != ".ipynb" or not self.text.strip():
            return [Document(self.path, self)]
        return [Document(self._name_module(name), self, cells) for name, cells in read_modules(self.text).items()]

    def _name_module(self, script: str) -> Path:
        # A script counts as a module of a package that has the notebook's name, so that it hides no real file.
        return self.path / os.path.basename(script) if script else self.path

    def replace_code(self, codes: Mapping[Path, str]) -> str:
        """Return the text with new code for some of its documents, which are given by their paths."""
        modules = {document.path: document.cells for document in self.documents}
        sources = {}
        for path, code in codes.items():
            if (cells := modules[path]) is None:
                return code
            sources.update(cells.split_code(code))
        return replace_sources(self.text, sources)


@dataclass(frozen=True, eq=False)
class Document:
    """One module of Python: a whole file, or cells of a notebook."""

    path: Path
    file: TextFile
    cells: CellModule | None = None

    @property
    def is_interactive(self) -> bool:
        return self.cells is not None and self.path == self.file.path

    @cached_property
    def text(self) -> str:
        """The code as it is written. This is enough for a search, and needs no IPython."""
        return self.file.text if self.cells is None else "\n".join(cell.body for cell in self.cells.cells)

    @property
    def code(self) -> str:
        return self.file.text if self.cells is None else self.cells.code

    def find_file_line(self, line: int) -> int:
        """Return the line of the file that holds this line of the code."""
        if self.cells is None:
            return line
        cell, inside = self.cells.places[line - 1]
        return min(cell.first_line + inside, cell.last_line)

    def describe_cell(self, line: int) -> str:
        """Return what to add to a message, since Jupyter does not show the lines of the file."""
        if self.cells is None:
            return ""
        cell, inside = self.cells.places[line - 1]
        return f" (code cell {cell.number}, line {inside})"


def read_file(path: Path) -> TextFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
    data = path.read_bytes()
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    cookie = _COOKIE.match(data, 0, 4096)
    encoding = _MARKS[mark] if mark else cookie[1].decode() if cookie else "utf-8"
    try:
        return TextFile(path, mark, encoding, data[len(mark) :].decode(encoding))
    except (UnicodeError, LookupError):
        # Any code page that extends ASCII: this one gives every byte back as it was.
        return TextFile(path, mark, "latin-1", data[len(mark) :].decode("latin-1"))
