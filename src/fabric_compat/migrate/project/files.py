"""Which files to look at."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


def source_files(folder: Path) -> Iterator[Path]:
    """The files below `folder` that git would not ignore. A folder that was asked for by name is never ignored."""
    above = [ignored for parent in reversed(list(walk_project_folders(folder))[1:]) for ignored in _gitignore(parent)]
    pending = [(folder, [ignored for ignored in above if not ignored.verdict(folder, True)])]
    while pending:
        current, inherited = pending.pop()
        ignores = [*inherited, *_gitignore(current)]
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                if not (entry.name in _NEVER or _is_environment(path) or _is_ignored(path, True, ignores)):
                    pending.append((path, ignores))
            elif is_source(path) and entry.is_file() and not _is_ignored(path, False, ignores):
                yield path


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def neighbours(path: Path) -> Iterator[Path]:
    """The rest of the project that `path` is a part of, in which its base classes and callers may be."""
    start = path if path.is_dir() else path.parent
    if "site-packages" not in start.parts:
        for folder in walk_project_folders(start):
            if any(os.path.exists(folder / mark) for mark in _ROOT_MARKS):
                return source_files(folder) if folder != path else iter(())
    return (
        iter(()) if path.is_dir() else (file for file in sorted(start.iterdir()) if is_source(file) and file.is_file())
    )
