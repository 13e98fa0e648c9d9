"""What `fabric-compat explain FC101` prints. The entries are in `codes.md`, which the manual includes too."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from importlib.resources import files

from fabric_compat.diagnostics.notes import MESSAGES

# A heading with one or more codes, a title in bold, and the text up to the next heading.
_ENTRY = re.compile(r"^### ([^\n]+)\n\n\*\*([^\n]+)\*\*\n\n(.+?)(?=^##|\Z)", re.MULTILINE | re.DOTALL)
_WIDTH = 79


@dataclass(frozen=True)
class Entry:
    """The explanation of a code. The bridges of all libraries share one for each kind of change."""

    codes: tuple[str, ...]
    title: str
    text: str


def read_entries() -> list[Entry]:
    """Return the entries in the order of the manual."""
    page = files("fabric_compat.diagnostics").joinpath("codes.md").read_text(encoding="utf-8")
    return [
        Entry(tuple(codes.split(", ")), title, " ".join(text.split())) for codes, title, text in _ENTRY.findall(page)
    ]


def explain_code(code: str) -> str:
    """Return the entry of a warning code, and the form of its message."""
    name = code.strip().upper()
    entry = next((entry for entry in read_entries() if name in entry.codes), None)
    if entry is None:
        raise ValueError(f"{code!r} is not a code. A code starts each warning and finding, as in FC101.")
    message = MESSAGES[name].format(old="...", new="...").replace("....", "...")
    paragraphs = (f"{name}: {entry.title}", entry.text, f"Message: {message}")
    return "\n\n".join(textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False) for paragraph in paragraphs)
