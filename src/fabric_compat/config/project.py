"""Read a project's settings and its pins of Lightning. The files are read as text and never run."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_compat.utils.files import FileTooLargeError, parse_toml, read_limited
from fabric_compat.utils.suggest import suggest_choice

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

MAX_FILE_BYTES = 10 * 2**20
MAX_INCLUDE_DEPTH = 20
TABLE_KEYS = ("lightning", "select", "ignore", "exclude")

PIN_FILES = re.compile(
    r"([\w.-]*(requirement|constraint)[\w.-]*|reqs?)\.(txt|in)|([\w.-]*[-_.])?(env|conda)[\w.-]*\.ya?ml"
    r"|pyproject\.toml|setup\.(cfg|py)",
    re.IGNORECASE,
)
LIGHTNING_NAME = r"(?:pytorch[-_.]lightning|lightning(?:[-_.](?:lite|fabric))?)"
_CLAUSE = r"(?:===|==|~=|!=|<=|>=|<|>|=|\^|~) ?v?\d[\w.*]*"
CLAUSES = rf"{_CLAUSE}(?:(?: ?, ?| ){_CLAUSE})*"
_VERSION = r"\d[\w.*]*"
# Each is matched against one line, whose comment is gone and whose runs of white space are single spaces.
_SPELLINGS = (
    # pip and conda: `name[extra]>=1.6,<1.7`, also in quotes, in a list, after a channel or after a setup.cfg key.
    rf"(?:^-?|[\"'=;,\[]|::) ?{LIGHTNING_NAME} ?(?:\[[\w, -]*\] ?)?(?:\( ?)?(?P<spec>{CLAUSES})",
    # conda, and the output of `pip list` or `conda list`: `name 1.6.5`, perhaps with a build and a channel.
    rf"^(?:- )?[\"']?(?:[\w/-]+::)?{LIGHTNING_NAME} (?P<spec>\d\.[\w.*]+)(?:[\"']|(?: [\w*-]+){{0,2}})$",
    # Poetry: `name = "^1.6"` or `name = {version = "1.6.5", ...}`.
    rf"^[\"']?{LIGHTNING_NAME}[\"']? ?= ?(?:\{{.*\b(?:version|tag) ?= ?)?[\"'] ?(?P<spec>{CLAUSES}|{_VERSION}) ?[\"']",
    # A git tag or release branch, its archive, and a wheel or source archive.
    r"/(?:pytorch-)?lightning(?:(?:\.git)?@|/archive/(?:refs/\w+/)?)(?:release/)?v?(?P<spec>\d\.\d+)",
    rf"(?:^|[/\\ ]){LIGHTNING_NAME}-(?P<spec>\d\.\d+)[\w.-]*\.(?:whl|tar\.gz)",
)
_INCLUDE = r"(?:- )?(?:-[rc]|--requirement|--constraint)[ =]*(?:file:)?[\"']?(?P<path>[^\"']+)[\"']?"


@dataclass(frozen=True)
class Pin:
    """One constraint on Lightning's version, as written."""

    specifier: str
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{escape(self.specifier)} in {format_path(self.path)}:{self.line}"

    def admits(self, version: str) -> bool:
        return self._clauses.contains(version, prereleases=True)

    @cached_property
    def _clauses(self) -> SpecifierSet:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        written = re.findall(f"{_CLAUSE}|{_VERSION}", self.specifier, re.IGNORECASE)
        try:
            return SpecifierSet(",".join(map(_convert_to_pip, written)))
        except InvalidSpecifier:
            raise ValueError(f"Cannot read the Lightning version {self}. Fix it, or pass --lightning.") from None


def escape(text: object) -> str:
    """Return the text with newlines and other control characters spelled out, so that it prints as one line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_path(path: Path) -> str:
    """Return a path ready to be printed: relative if it is in the current folder or that is shorter, else absolute."""
    try:
        relative = os.path.relpath(path)
        return escape(min(relative, str(path), key=len) if relative.startswith("..") else relative)
    except (OSError, ValueError):  # The current folder is gone, or on another drive.
        return escape(path)


def expand_poetry_clause(operator: str, version: str) -> str:
    """Return pip's spelling of `^version`, which keeps the first number that is not 0, or of `~version`."""
    parts = version.split(".")
    first_kept = next((index for index, part in enumerate(parts) if part != "0"), len(parts) - 1)
    return f">={version},=={'.'.join(parts[: first_kept + 1 if operator == '^' else 2])}.*"


def _convert_to_pip(clause: str) -> str:
    """Respell a conda or Poetry clause as pip would write it."""
    operator, version = re.findall(r"([=~!<>^]*)v?(.*)", re.sub(r"\s", "", clause).lower())[0]
    major_minor = ".".join(version.split(".")[:2])
    if operator in ("^", "~"):
        return expand_poetry_clause(operator, version)
    if operator in ("", "=", "==", "==="):
        # The patch level never matters, and this way 1.6.0rc1 and 1.8.5.post0 count as their release.
        return f"=={major_minor.removesuffix('*').removesuffix('.')}.*"
    return f"{operator}{version if operator == '!=' else version.removesuffix('.*')}"


def read_text(path: Path) -> str:
    try:
        data = read_limited(path, MAX_FILE_BYTES)
    except OSError as error:
        raise ValueError(f"Cannot read {escape(path)}: {error.strerror}. Fix that, or pass --lightning.") from None
    except FileTooLargeError as error:
        raise ValueError(f"{escape(path)} is {error}. Pass --lightning to skip reading it.") from None
    # PowerShell's `pip freeze > requirements.txt` writes UTF-16. What we look for is ASCII in any other encoding.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return "\n".join(data.decode(encoding, errors="replace").splitlines())


def walk_project_folders(start: Path) -> Iterator[Path]:
    """Yield `start` and its parents, up to the root of its git checkout. The search stops below the home folder."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    for folder in (start, *start.parents):
        yield folder
        if os.path.exists(folder / ".git") or home in (folder, folder.parent):
            return


def read_configured_release(start: Path) -> tuple[object, str] | None:
    found = read_setting("lightning", start)
    return found and (found[0], format_path(found[1]))


def read_setting(key: str, start: Path) -> tuple[object, Path] | None:
    """Return a setting of `[tool.fabric-compat]`, and the nearest `pyproject.toml` that has it."""
    for folder in walk_project_folders(start):
        path = folder / "pyproject.toml"
        table = _read_our_table(path) if os.path.isfile(path) else {}
        if key in table:
            return table[key], path
    return None


def _read_our_table(path: Path) -> dict[str, object]:
    text = read_text(path)
    if not re.search("fabric[-_]compat", text, re.IGNORECASE):
        return {}
    try:
        tools = parse_toml(text).get("tool", {})
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{escape(path)} is not valid TOML: {error}.") from None
    if not isinstance(tools, dict):
        return {}
    ours = [table for name, table in tools.items() if name.lower().replace("_", "-") == "fabric-compat"]
    if ours and not isinstance(ours[0], dict):
        raise ValueError(f'{escape(path)}: tool.fabric-compat must be a table, with a line such as lightning = "1.6".')
    table: dict[str, object] = ours[0] if ours else {}
    for key in table:
        if key not in TABLE_KEYS:
            raise ValueError(
                f"{escape(path)}: [tool.fabric-compat] has no setting {key!r}. {suggest_choice(key, TABLE_KEYS)}"
            )
    return table


def find_nearest_pins(start: Path) -> Sequence[Pin]:
    """Return the constraints on Lightning in the nearest folder that has any. A repeated one is listed once."""
    for folder in walk_project_folders(start):
        seen: set[Path] = set()
        pins: dict[str, Pin] = {}
        for path in _list_pin_files(folder):
            for pin in _read_pins(path, seen):
                pins.setdefault(pin.specifier, pin)
        if pins:
            return list(pins.values())
    return []


def _list_pin_files(folder: Path) -> list[Path]:
    try:
        paths = [folder / name for name in sorted(filter(PIN_FILES.fullmatch, os.listdir(folder)))]
        paths += [path for path in sorted(folder.glob("requirements/*")) if path.suffix in (".txt", ".in")]
        return list(filter(os.path.isfile, paths))
    except OSError:  # A parent folder that cannot be listed is not part of the project.
        return []


def _read_pins(path: Path, seen: set[Path]) -> Iterator[Pin]:
    for source, number, line in read_lines(path, seen):
        for spelling in _SPELLINGS if "lightning" in line.lower() else ():
            yield from (Pin(match["spec"], source, number) for match in re.finditer(spelling, line, re.IGNORECASE))


def read_lines(path: Path, seen: set[Path], depth: int = 0) -> Iterator[tuple[Path, int, str]]:
    """Yield the numbered lines of a requirements file and of the files that it includes, except those in `seen`."""
    if path.resolve() in seen:
        return
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{escape(path)} is included through more than {MAX_INCLUDE_DEPTH} files. Pass --lightning.")
    seen.add(path.resolve())
    for number, line in split_lines(read_text(path)):
        include = re.fullmatch(_INCLUDE, line)
        if include and os.path.isfile(included := path.parent / include["path"].replace("\\", "/")):
            yield from read_lines(included, seen, depth + 1)
        else:
            yield path, number, line


def split_lines(text: str) -> Iterator[tuple[int, str]]:
    """Number the lines, drop their comments, and join those that end in a backslash."""
    words: list[str] = []
    first = 1
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = re.split(r"(?:^|\s)#", raw, maxsplit=1)[0].rstrip()
        words += line.removesuffix("\\").split()
        if not line.endswith("\\"):
            yield first, " ".join(words)
            words, first = [], number + 1
