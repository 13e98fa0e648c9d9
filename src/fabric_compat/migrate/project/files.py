"""Search folders for source files."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from fabric_compat.config.project import read_text, walk_project_folders

SUFFIXES = (".py", ".ipynb")
_NEVER = frozenset({".git", ".hg", ".ipynb_checkpoints", "__pycache__", "node_modules"})
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class Ignore:
    """Patterns in the syntax of `.gitignore`, which hold below `folder`."""

    folder: Path
    patterns: GitIgnoreSpec

    @classmethod
    def of(cls, folder: Path, lines: Sequence[str]) -> Ignore:
        return cls(folder, GitIgnoreSpec.from_lines(filter(_is_valid, lines)))

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        return self.patterns.check_file(path.relative_to(self.folder).as_posix() + "/" * is_folder).include


def _is_valid(line: str) -> bool:
    """Git passes over a pattern that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _gitignore(folder: Path) -> list[Ignore]:
    path = folder / ".gitignore"
    return [Ignore.of(folder, read_text(path).splitlines())] if os.path.isfile(path) else []


def _is_ignored(path: Path, is_folder: bool, ignores: Sequence[Ignore]) -> bool:
    verdicts = (ignore.verdict(path, is_folder) for ignore in reversed(ignores))
    return next((verdict for verdict in verdicts if verdict is not None), False)


@dataclass
class Listing:
    """What a search of folders has found."""

    # Source files as they were reached, which may be through a link.
    files: list[Path] = field(default_factory=list)
    # Links to folders. They are not entered, because most lead to data.
    linked_folders: list[Path] = field(default_factory=list)
    # Why a folder or a link could not be read.
    problems: dict[Path, str] = field(default_factory=dict)


def search_folder(folder: Path, listing: Listing) -> None:
    """Add the files below `folder` that git tracks or would not ignore. The folder itself is never ignored."""
    above = [ignored for parent in reversed(list(walk_project_folders(folder))[1:]) for ignored in _gitignore(parent)]
    pending = [(folder, [ignored for ignored in above if not ignored.verdict(folder, True)])]
    skipped: set[Path] = set()
    while pending:
        current, inherited = pending.pop()
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            listing.problems[current] = error.strerror or str(error)
            continue
        ignores = [*inherited, *_gitignore(current)]
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry.path))
            if entry.name in _NEVER or not (is_folder or is_source(entry.name)):
                continue
            path = current / entry.name
            if is_folder and _is_environment(path):
                continue
            if is_folder and entry.is_symlink():
                listing.linked_folders.append(path)
            elif _is_ignored(path, is_folder, ignores):
                skipped.add(path)
            elif is_folder:
                pending.append((path, ignores))
            elif os.path.isfile(path):
                listing.files.append(path)
            elif entry.is_symlink():
                listing.problems[path] = "it is a link that leads to no file"
    if "site-packages" not in folder.parts:
        _add_tracked_files(skipped, listing)


def _add_tracked_files(ignored: set[Path], listing: Listing) -> None:
    """Add the files that git tracks although they, or a folder above them, match a `.gitignore`."""
    for root in {list(walk_project_folders(folder))[-1] for folder in {path.parent for path in ignored}}:
        if not (os.path.isfile(root / ".git") or os.path.isfile(root / ".git" / "index")):
            continue
        command = [
            "git",
            "-c",
            "core.fsmonitor=false",
            "ls-files",
            "-z",
            "--",
            *(f":(icase)*{end}" for end in SUFFIXES),
        ]
        try:
            names = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout.split(b"\0")
        except (OSError, subprocess.CalledProcessError):
            listing.problems[root / ".gitignore"] = "git could not say whether it tracks files that this one ignores"
            continue
        paths = (root / os.fsdecode(name) for name in names if name)
        listing.files += [
            path
            for path in paths
            if is_source(path.name) and not ignored.isdisjoint((path, *path.parents)) and os.path.isfile(path)
        ]


def is_source(name: str) -> bool:
    # macOS keeps the attributes of `name` in a binary file `._name`.
    return name.lower().endswith(SUFFIXES) and not name.startswith("._")


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def find_project_root(start: Path) -> Path | None:
    """Return the nearest folder at or above `start` that is a checkout or has a packaging file."""
    folders = () if "site-packages" in start.parts else walk_project_folders(start)
    return next((folder for folder in folders if any(os.path.exists(folder / mark) for mark in _ROOT_MARKS)), None)
