"""A program leaves Lite in one step. Once its import is gone, what was left behind can no longer be recognised."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.migrate.report import Line, shown

# A program runs on Fabric without these changes, if with other numbers, so they may be switched off.
_OPTIONAL = ("FC500", "FC513", "FC523", "FC524", "FC530", "FC544", "FC562")


@dataclass(frozen=True)
class Withheld:
    """A finding that this run would pass over."""

    line: Line
    is_switched_off: bool

    @property
    def suggest_choice(self) -> str:
        place = f"{shown(self.line.path)}:{self.line.line}"
        if self.is_switched_off:
            return f"{self.line.code} at {place} is switched off. Select it too, or put `# noqa` on that line"
        return f"{self.line.code} at {place} is outside the paths given. Pass the whole project, or exclude that file"


def refuse_half(withheld: Iterable[Withheld], linked: Collection[Path]) -> None:
    """`linked` has the file that is about to change, those that it imports and those that import it."""
    for finding in withheld:
        is_essential = finding.line.is_fixable and finding.line.code not in _OPTIONAL
        if finding.line.path in linked and (is_essential or not finding.is_switched_off):
            raise ValueError(f"a program has to be migrated as a whole, and {finding.suggest_choice}")
