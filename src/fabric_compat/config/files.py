"""Finds the files in which a project lists its packages, by kind of evidence."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from fabric_compat.config.project import LIGHTNING_NAME, PIN_FILES, Pin, read_text, walk_project_folders
from fabric_compat.config.requirements import Requirement, read_instructions, read_requirements

MAX_FILES_OF_A_KIND = 30
_ENDINGS = (".cfg", ".in", ".lock", ".markdown", ".md", ".MD", ".py", ".rst", ".sh", ".toml", ".txt", ".yaml", ".yml")


@dataclass(frozen=True)
class FileKind:
    """A kind of file. The patterns match whole names, in any case."""

    names: str
    subfolders: str
    paths_in_subfolders: str
    read: Callable[[Path], Iterator[Requirement]]
    max_bytes: int = 10 * 2**20

    def find_files(self, folder: Path) -> list[Path]:
        names = list_folder(folder)
        paths = _select(folder, names, self.names)
        for subfolder in _select(folder, names, self.subfolders):
            inner = [f"{subfolder.name}/{name}" for name in list_folder(subfolder)]
            paths += _select(folder, inner, self.paths_in_subfolders)
        files = (path for path in paths if os.path.isfile(path) and os.path.getsize(path) <= self.max_bytes)
        return list(islice(files, MAX_FILES_OF_A_KIND))


_ENVIRONMENT_FOLDERS = r"\.?(envs?|environments?|conda([-_]?envs?)?|requirements)"
_CONDA_LOCKS = r"(.*[-_.])?conda-lock\.ya?ml|conda-(linux|osx|win)-\w+\.lock"
_SPEC_FILES = r"(.*[-_.])?(spec|spec[-_]?(file|list)|explicit|conda|env|environment|packages?[-_]list)([-_.].*)?\.txt"
_INSTRUCTIONS = (
    r"(.*[-_.])?(docker|container)file([-_.].*)?|(install\w*|setup\w*|\w*env(ironment)?)\.sh"
    r"|(readme|install|installation|setup|requirements?|environment|getting[-_]started)([-_.][\w-]*)?\.(md|rst|markdown)"
    r"|(readme|install)(\.txt)?"
)

LOCK_FILES = FileKind(
    rf"(poetry|uv|pdm|pipfile)\.lock|pylock\.(\w+\.)?toml|{_CONDA_LOCKS}",
    _ENVIRONMENT_FOLDERS,
    rf".*/({_CONDA_LOCKS})",
    read_requirements,
)
REQUIREMENT_FILES = FileKind(
    rf"(?!.*conda-lock)({PIN_FILES.pattern}|pipfile|{_SPEC_FILES})",
    _ENVIRONMENT_FOLDERS,
    rf"(?!.*conda-lock)(.*\.ya?ml|.*/({_SPEC_FILES})|.*requirement(?!.*(readme|license)).*\.(txt|in))",
    read_requirements,
)
INSTRUCTION_FILES = FileKind(
    _INSTRUCTIONS, r"docs?|docker|\.devcontainer", rf".*/({_INSTRUCTIONS})", read_instructions, 2**20
)


def list_folder(folder: Path) -> list[str]:
    """Return the sorted names in a folder, without those that have another file ending, such as images.

    A folder that cannot be listed has none.
    """
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(name for name in names if name.endswith(_ENDINGS) or "." not in name[1:] or "ockerfile" in name)


def _select(folder: Path, names: Sequence[str], pattern: str) -> list[Path]:
    return [folder / name for name in filter(re.compile(pattern, re.IGNORECASE).fullmatch, names)]


def find_lightning_pins(kind: FileKind, starts: Sequence[Path]) -> list[Pin]:
    """Return the pins of Lightning in the nearest folder that has any. Files that cannot be read are skipped."""
    for folder in walk_up(starts):
        pins: dict[str, Pin] = {}
        for path in kind.find_files(folder):
            with suppress(ValueError):
                for pin in _read_lightning_pins(kind, path, read_text(path)):
                    pins.setdefault(pin.specifier, pin)
        if pins:
            return list(pins.values())
    return []


@lru_cache(maxsize=64)
def _read_lightning_pins(kind: FileKind, path: Path, text: str) -> list[Pin]:
    """The result is kept for as long as the text is the same, because `check` asks once for each source file."""
    requirements = kind.read(path) if "lightning" in text.lower() else ()
    return [item.pin for item in requirements if item.pin.specifier and re.fullmatch(LIGHTNING_NAME, item.name)]


def walk_up(starts: Sequence[Path]) -> list[Path]:
    """Return the project folders at and above each start, nearest first and each once."""
    return list(dict.fromkeys(folder for start in starts for folder in walk_project_folders(start)))
