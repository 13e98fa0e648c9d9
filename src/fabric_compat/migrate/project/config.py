"""Decide what to report and for which release, from the options and then from `[tool.fabric-compat]`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fabric_compat.config.project import escape, read_setting
from fabric_compat.config.releases import Release, ReleaseChoice, choose_release, release_named
from fabric_compat.config.spellings import find_spellings
from fabric_compat.diagnostics.notes import MESSAGES
from fabric_compat.migrate.project.files import Ignore
from fabric_compat.utils.suggest import suggest_choice

_OLD_LITE_IMPORT = re.compile(
    r"^[ \t]*(from|import) (pytorch_)?lightning\S*([._]lite\b|.*\bLightningLite\b)", re.MULTILINE
)
_RELEASE_IN_CODE = re.compile(
    r"(?:^[ \t]*class \w+\(|\bLite\(|\binstall\()[^()]*(?:\([^()]*\)[^()]*)*\brelease ?= ?[\"']([\w.]+)[\"']",
    re.MULTILINE,
)
_CHOICES: dict[object, ReleaseChoice] = {}


def codes(values: object, place: str) -> tuple[str, ...]:
    """Read codes or their beginnings, given as a list or with commas between them."""
    if not isinstance(values, (list, tuple)) or not all(isinstance(value, str) for value in values):
        raise ValueError(f'{place} must be a list of codes, such as ["FC101", "FC5"], not {values!r}.')
    found = tuple(code for text in values for code in re.findall(r"[^\s,]+", text.upper()))
    for code in found:
        if not any(message.startswith(code) for message in MESSAGES):
            raise ValueError(f"{place}: there is no code {code!r}. {suggest_choice(code, MESSAGES)}")
    return found


def _find_named_release(path: Path, program: Mapping[Path, str]) -> Release | None:
    """Return the release that `path` names in its code, or else the one that the program's other files agree on."""
    matches = {file: _RELEASE_IN_CODE.search(code) for file, code in program.items() if "fabric_compat" in code}
    named = {file: release_named(found[1], escape(file)) for file, found in matches.items() if found}
    if named and any(map(_OLD_LITE_IMPORT.search, program.values())):  # A ported script must not hide an old one.
        named = {file: release for file, release in named.items() if release.has_old_trainer}
    agreed = set(named.values())
    return named.get(path) or (agreed.pop() if len(agreed) == 1 else None)


@dataclass(frozen=True)
class Selection:
    release: ReleaseChoice | None = None
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def includes(self, code: str, path: Path) -> bool:
        """`--select` replaces both lists of the project, and `--ignore` adds to them."""
        select = self.select or _codes("select", path.parent)
        ignore = self.ignore + (() if self.select else _codes("ignore", path.parent))
        return code.startswith(select or "") and not code.startswith(ignore)

    def excludes(self, path: Path) -> bool:
        patterns = _excluded(path.parent)
        return patterns is not None and bool(patterns.verdict(path, os.path.isdir(path)))

    def release_for(self, path: Path, program: Mapping[Path, str]) -> ReleaseChoice:
        """Choose the release as `run` would for `path`. `program` has the code of the files that are read with it."""
        if named := _find_named_release(path, program):
            return ReleaseChoice(named, "for the programs that name it in their code")
        if self.release:
            return self.release
        # The choice depends on the folder and on the spellings alone, and searching the folder for pins takes long.
        key = path.parent, frozenset((found.text, found.releases) for found in find_spellings(program))
        if key not in _CHOICES:
            _CHOICES[key] = choose_release(folders=[path.parent], read_pins=True, sources=program)
        return _CHOICES[key]


@cache
def _codes(key: str, folder: Path) -> tuple[str, ...]:
    found = read_setting(key, folder)
    return () if found is None else codes(found[0], f"{key} in {escape(found[1])}")


@cache
def _excluded(folder: Path) -> Ignore | None:
    if (found := read_setting("exclude", folder)) is None:
        return None
    patterns, path = found
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f'exclude in {escape(path)} must be a list of patterns, such as ["old/"], not {patterns!r}.')
    return Ignore.of(path.parent, patterns)


def clear_caches() -> None:
    """The files may have changed since the last command in this process."""
    _CHOICES.clear()
    for cached in (_codes, _excluded):
        cached.cache_clear()
