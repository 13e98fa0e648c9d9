"""A file as the Python text that it holds, and the way back to its bytes."""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.migrate.project.notebook import Notebook
from fabric_compat.utils.atomic import replace_file

MAX_FILE_BYTES = 500 * 2**20
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_COOKIE = re.compile(rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")


@dataclass(frozen=True)
class Document:
    path: Path
    mark: bytes
    encoding: str
    # The whole file, and the Python in it. They differ for a notebook.
    text: str
    code: str
    notebook: Notebook | None = None

    def text_with(self, code: str) -> str:
        return code if self.notebook is None else self.notebook.text_with(code)

    def file_line(self, line: int) -> int:
        return line if self.notebook is None else self.notebook.file_lines[line - 1]

    def cell_of(self, line: int) -> str:
        """What to add to a message, since Jupyter does not show the lines of the file."""
        if self.notebook is None:
            return ""
        cell, inside = self.notebook.place_of(line)
        return f" (code cell {cell}, line {inside})"

    def write(self, text: str) -> None:
        """Replace the file in one step. A link goes on pointing at it, and its mode stays."""
        target = self.path.resolve()
        if not os.access(target, os.W_OK):
            raise PermissionError(13, "Permission denied")
        with replace_file(target) as file:
            file.write(self.mark + text.encode(self.encoding))


def read_document(path: Path) -> Document:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
    data = path.read_bytes()
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    cookie = _COOKIE.match(data)
    encoding = _MARKS[mark] if mark else cookie[1].decode() if cookie else "utf-8"
    try:
        text = data[len(mark) :].decode(encoding)
    except (UnicodeError, LookupError):
        # Any code page that extends ASCII: this one gives every byte back as it was.
        encoding, text = "latin-1", data[len(mark) :].decode("latin-1")
    if path.suffix.lower() != ".ipynb" or not text.strip():
        return Document(path, mark, encoding, text, text)
    notebook = Notebook.parse(text)
    return Document(path, mark, encoding, text, notebook.code, notebook)
