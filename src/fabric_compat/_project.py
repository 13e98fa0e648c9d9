"""What a project's own files say about its Lightning release. They are read as text and never run."""

from __future__ import annotations

import codecs
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabric_compat._suggest import way_out

MAX_FILE_BYTES = 10 * 2**20
MAX_INCLUDE_DEPTH = 20
TABLE_KEYS = ("lightning", "select", "ignore", "exclude")

_PIN_FILES = re.compile(
    r"([\w.-]*(requirement|constraint)[\w.-]*|reqs?)\.(txt|in)|([\w.-]*[-_.])?(env|conda)[\w.-]*\.ya?ml"
    r"|pyproject\.toml|setup\.(cfg|py)",
    re.IGNORECASE,
)
_PACKAGE = r"(?:pytorch[-_.]lightning|lightning(?:[-_.](?:lite|fabric))?)"
_CLAUSE = r"(?:===|==|~=|!=|<=|>=|<|>|=|\^|~) ?v?\d[\w.*]*"
_CLAUSES = rf"{_CLAUSE}(?:(?: ?, ?| ){_CLAUSE})*"
_VERSION = r"\d[\w.*]*"
# Each is matched against one line, whose comment is gone and whose runs of white space are single spaces.
_SPELLINGS = (
    # pip and conda: `name[extra]>=1.6,<1.7`, also in quotes, in a list, after a channel or after a setup.cfg key.
    rf"(?:^-?|[\"'=;,\[]|::) ?{_PACKAGE} ?(?:\[[\w, -]*\] ?)?(?:\( ?)?(?P<spec>{_CLAUSES})",
    # conda, and the output of `pip list` or `conda list`: `name 1.6.5`, perhaps with a build and a channel.
    rf"^(?:- )?[\"']?(?:[\w/-]+::)?{_PACKAGE} (?P<spec>\d\.[\w.*]+)(?:[\"']|(?: [\w*-]+){{0,2}})$",
    # Poetry: `name = "^1.6"` or `name = {version = "1.6.5", ...}`.
    rf"^[\"']?{_PACKAGE}[\"']? ?= ?(?:\{{.*\b(?:version|tag) ?= ?)?[\"'] ?(?P<spec>{_CLAUSES}|{_VERSION}) ?[\"']",
    # A git tag or release branch, its archive, and a wheel or source archive.
    r"/(?:pytorch-)?lightning(?:(?:\.git)?@|/archive/(?:refs/\w+/)?)(?:release/)?v?(?P<spec>\d\.\d+)",
    rf"(?:^|[/\\ ]){_PACKAGE}-(?P<spec>\d\.\d+)[\w.-]*\.(?:whl|tar\.gz)",
)
_INCLUDE = r"(?:- )?(?:-[rc]|--requirement|--constraint)[ =]*(?:file:)?[\"']?(?P<path>[^\"']+)[\"']?"


@dataclass(frozen=True)
class Pin:
    """One constraint on Lightning's version, as written."""

    specifier: str
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.specifier} in {_shown(self.path)}:{self.line}"

    def admits(self, version: str) -> bool:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        written = re.findall(f"{_CLAUSE}|{_VERSION}", self.specifier, re.IGNORECASE)
        try:
            clauses = SpecifierSet(",".join(map(_standard, written)))
        except InvalidSpecifier:
            raise ValueError(f"Cannot read the Lightning version {self}. Fix it, or pass --lightning.") from None
        return clauses.contains(version, prereleases=True)


def _shown(path: Path) -> Path:
    """The shorter of the path and the way to it from the current folder."""
    try:
        return Path(min(os.path.relpath(path), str(path), key=len))
    except (OSError, ValueError):  # The current folder is gone, or on another drive.
        return path


def _standard(clause: str) -> str:
    """Respell a conda or Poetry clause as pip would write it."""
    operator, version = re.findall(r"([=~!<>^]*)v?(.*)", re.sub(r"\s", "", clause).lower())[0]
    major_minor = ".".join(version.split(".")[:2])
    if operator == "^":
        return f">={version},=={version.split('.')[0]}.*"
    if operator == "~":
        return f">={version},=={major_minor}.*"
    if operator in ("", "=", "==", "==="):
        # The patch level never matters, and this way 1.6.0rc1 and 1.8.5.post0 count as their release.
        return f"=={major_minor.removesuffix('*').removesuffix('.')}.*"
    return f"{operator}{version if operator == '!=' else version.removesuffix('.*')}"


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Fix that, or pass --lightning.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB. Pass --lightning to skip reading it.")
    # PowerShell's `pip freeze > requirements.txt` writes UTF-16. What we look for is ASCII in any other encoding.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return "\n".join(data.decode(encoding, errors="replace").splitlines())


def project_folders(start: Path) -> Iterator[Path]:
    """Yield `start` and its parents, up to the root of its git checkout. The home folder is nobody's project."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    for folder in (start, *start.parents):
        yield folder
        if os.path.exists(folder / ".git") or home in (folder, folder.parent):
            return


def configured_release(start: Path) -> tuple[object, Path] | None:
    found = configured("lightning", start)
    return found and (found[0], _shown(found[1]))


def configured(key: str, start: Path) -> tuple[object, Path] | None:
    """Return a setting of `[tool.fabric-compat]`, and the nearest `pyproject.toml` that has it."""
    for folder in project_folders(start):
        path = folder / "pyproject.toml"
        table = _our_table(path) if os.path.isfile(path) else {}
        if key in table:
            return table[key], path
    return None


def _our_table(path: Path) -> dict[str, object]:
    text = read_text(path)
    if not re.search("fabric[-_]compat", text, re.IGNORECASE):
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(text).get("tool", {})
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None
    if not isinstance(tools, dict):
        return {}
    ours = [table for name, table in tools.items() if name.lower().replace("_", "-") == "fabric-compat"]
    if ours and not isinstance(ours[0], dict):
        raise ValueError(f'{path}: tool.fabric-compat must be a table, with a line such as lightning = "1.6".')
    table: dict[str, object] = ours[0] if ours else {}
    for key in table:
        if key not in TABLE_KEYS:
            raise ValueError(f"{path}: [tool.fabric-compat] has no setting {key!r}. {way_out(key, TABLE_KEYS)}")
    return table


def nearest_pins(start: Path) -> Sequence[Pin]:
    """Return the constraints on Lightning in the nearest folder that has any. A repeated one is listed once."""
    for folder in project_folders(start):
        seen: set[Path] = set()
        pins: dict[str, Pin] = {}
        for path in _pin_files(folder):
            for pin in _pins_in(path, seen, depth=0):
                pins.setdefault(pin.specifier, pin)
        if pins:
            return list(pins.values())
    return []


def _pin_files(folder: Path) -> list[Path]:
    try:
        paths = [path for path in sorted(folder.iterdir()) if _PIN_FILES.fullmatch(path.name)]
        paths += [path for path in sorted(folder.glob("requirements/*")) if path.suffix in (".txt", ".in")]
        return list(filter(os.path.isfile, paths))
    except OSError:  # A parent that may be crossed but not listed is not part of the project.
        return []


def _pins_in(path: Path, seen: set[Path], depth: int) -> Iterator[Pin]:
    if path.resolve() in seen:
        return
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} is included through more than {MAX_INCLUDE_DEPTH} files. Pass --lightning.")
    seen.add(path.resolve())
    for number, line in _lines(read_text(path)):
        include = re.fullmatch(_INCLUDE, line)
        if include and os.path.isfile(included := path.parent / include["path"].replace("\\", "/")):
            yield from _pins_in(included, seen, depth + 1)
        elif "lightning" in line.lower():
            for spelling in _SPELLINGS:
                yield from (Pin(match["spec"], path, number) for match in re.finditer(spelling, line, re.IGNORECASE))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Number the lines, drop their comments, and join those that end in a backslash."""
    words: list[str] = []
    first = 1
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = re.split(r"(?:^|\s)#", raw, maxsplit=1)[0].rstrip()
        words += line.removesuffix("\\").split()
        if not line.endswith("\\"):
            yield first, " ".join(words)
            words, first = [], number + 1
