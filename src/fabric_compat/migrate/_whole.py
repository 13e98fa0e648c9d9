"""Check that all files of a program leave Lite together.

Once the import is gone, leftover uses cannot be recognized.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.migrate.report import Line, format_path

# Without these changes a program still runs on Fabric, with other numbers, so they may be switched off.
_OPTIONAL = ("FC500", "FC513", "FC523", "FC524", "FC530", "FC544", "FC562")


@dataclass(frozen=True)
class Withheld:
    """A finding that this run would not act on."""

    line: Line
    is_switched_off: bool

    @property
    def advice(self) -> str:
        place = f"{format_path(self.line.path)}:{self.line.line}"
        if self.is_switched_off:
            return f"{self.line.code} at {place} is switched off. Select it too, or put `# noqa` on that line"
        return f"{self.line.code} at {place} is outside the paths given. Pass the whole project, or exclude that file"


def check_migrated_together(withheld: Iterable[Withheld], linked: Collection[Path]) -> None:
    """Raise if a linked file would keep a use of Lite.

    `linked` has the changing file, its imports and its importers.
    """
    for finding in withheld:
        is_essential = finding.line.is_fixable and finding.line.code not in _OPTIONAL
        if finding.line.path in linked and (is_essential or not finding.is_switched_off):
            raise ValueError(f"a program has to be migrated as a whole, and {finding.advice}")
