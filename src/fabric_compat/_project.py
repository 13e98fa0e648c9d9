"""What a project's own files say about its Lightning release. They are read as text and never run."""

from __future__ import annotations

import codecs
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabric_compat._suggest import way_out

MAX_FILE_BYTES = 10 * 2**20
MAX_INCLUDE_DEPTH = 20
TABLE_KEYS = ("lightning",)

_PIN_FILES = re.compile(
    r"[\w.-]*(requirements|constraints)[\w.-]*\.(txt|in)|(env|conda)[\w.-]*\.ya?ml|pyproject\.toml|setup\.(cfg|py)",
    re.IGNORECASE,
)
_PACKAGE = r"(?:pytorch[-_.]lightning|lightning(?:[-_.](?:lite|fabric))?)"
_CLAUSE = r"(?:===|==|~=|!=|<=|>=|<|>|=|\^|~)[ \t]*v?\d[\w.*]*"
_CLAUSES = rf"{_CLAUSE}(?:[ \t]*,[ \t]*{_CLAUSE})*"
# pip and conda: `name[extra]>=1.6,<1.7`, also in quotes, in a YAML list, after a channel or after a setup.cfg key.
_REQUIREMENT = re.compile(
    rf"(?:^|[\"'=;]|::|^[ \t]*-)[ \t]*{_PACKAGE}[ \t]*(?:\[[\w, -]*\])?[ \t]*\(?"
    rf"(?P<spec>{_CLAUSES}|(?<=[ \t])\d[\w.*]*$)",
    re.IGNORECASE,
)
# Poetry: `name = "^1.6"` or `name = {version = "1.6.5", ...}`.
_POETRY = re.compile(
    rf"^[\"']?{_PACKAGE}[\"']?[ \t]*=[ \t]*(?:\{{.*\bversion[ \t]*=[ \t]*)?[\"'](?P<spec>{_CLAUSES}|\d[\w.*]*)[\"']",
    re.IGNORECASE,
)
_GIT_TAG = re.compile(r"/(?:pytorch-)?lightning(?:\.git)?@(?:release/)?v?(?P<spec>1\.\d+)", re.IGNORECASE)
_INCLUDE = re.compile(r"^(?:-[ \t]+)?(?:-[rc]|--requirement|--constraint)[ \t=]*(?P<path>\S.*)$")


@dataclass(frozen=True)
class Pin:
    """One constraint on Lightning's version, as written."""

    specifier: str
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.specifier} at {self.path}:{self.line}"

    def admits(self, version: str) -> bool:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            clauses = SpecifierSet(",".join(_standard(clause) for clause in self.specifier.split(",")))
        except InvalidSpecifier:
            raise ValueError(f"Cannot read the Lightning version {self}. Fix it, or pass --lightning.") from None
        return clauses.contains(version, prereleases=True)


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


def _read(path: Path) -> str:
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
    """Yield `start` and its parents, up to the root of its git checkout."""
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def configured_release(start: Path) -> tuple[object, Path] | None:
    """Return `[tool.fabric-compat] lightning` from the nearest `pyproject.toml` that sets it."""
    for folder in project_folders(start):
        path = folder / "pyproject.toml"
        table = _our_table(path) if path.is_file() else {}
        if "lightning" in table:
            return table["lightning"], path
    return None


def _our_table(path: Path) -> dict[str, object]:
    text = _read(path)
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
    ours = [table for name, table in dict(tools).items() if name.lower().replace("_", "-") == "fabric-compat"]
    if ours and not isinstance(ours[0], dict):
        raise ValueError(f'{path}: tool.fabric-compat must be a table, with a line such as lightning = "1.6".')
    table: dict[str, object] = ours[0] if ours else {}
    for key in table:
        if key not in TABLE_KEYS:
            raise ValueError(f"{path}: [tool.fabric-compat] has no setting {key!r}. {way_out(key, TABLE_KEYS)}")
    return table


def nearest_pins(start: Path) -> Sequence[Pin]:
    """Return the constraints on Lightning in the nearest folder that has any."""
    for folder in project_folders(start):
        seen: set[Path] = set()
        if pins := [pin for path in _pin_files(folder) for pin in _pins_in(path, seen, depth=0)]:
            return pins
    return []


def _pin_files(folder: Path) -> list[Path]:
    try:
        paths = [path for path in sorted(folder.iterdir()) if _PIN_FILES.fullmatch(path.name)]
        return [path for path in (*paths, *sorted(folder.glob("requirements/*.txt"))) if path.is_file()]
    except OSError:  # A parent that may be crossed but not listed is not part of the project.
        return []


def _pins_in(path: Path, seen: set[Path], depth: int) -> Iterator[Pin]:
    if path.resolve() in seen:
        return
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} is included through more than {MAX_INCLUDE_DEPTH} files. Pass --lightning.")
    seen.add(path.resolve())
    in_our_table = False
    for number, raw in enumerate(_read(path).split("\n"), 1):
        line = re.split(r"(?:^|\s)#", raw, maxsplit=1)[0].strip()
        if line.startswith("["):
            in_our_table = "fabric-compat" in line
        if (include := _INCLUDE.match(line)) and (included := path.parent / include["path"]).is_file():
            yield from _pins_in(included, seen, depth + 1)
        elif "lightning" in line.lower() and not in_our_table:
            for pattern in (_REQUIREMENT, _POETRY, _GIT_TAG):
                yield from (Pin(match["spec"], path, number) for match in pattern.finditer(line))
