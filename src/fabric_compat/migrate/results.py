"""What is asked of the analysis of one program, and what it gives back. Both travel between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fabric_compat.config.releases import ReleaseChoice
from fabric_compat.migrate.helpers.needs import HelperNeeds
from fabric_compat.migrate.programs import FileGroup
from fabric_compat.migrate.report import Line

Target = Literal["fabric", "lite"]


@dataclass(frozen=True)
class Request:
    target: Target
    # Rewriting takes as long as all the rest, and `check` does not need it.
    rewrites: bool = False
    # A script that stands alone stays one file.
    keeps_helpers_inline: bool = False
    # For a file that no program imports, the program whose release it has if no pin says otherwise.
    neighbour: FileGroup | None = None


@dataclass(frozen=True)
class Outcome:
    """The findings in one module, and its new code if it changes."""

    path: Path
    lines: tuple[Line, ...]
    code: str | None = None
    needs: HelperNeeds = field(default_factory=HelperNeeds)


@dataclass
class ProgramResult:
    group: FileGroup
    choice: ReleaseChoice
    outcomes: list[Outcome] = field(default_factory=list)
    # Why a module could not be read or rewritten.
    errors: dict[Path, str] = field(default_factory=dict)
