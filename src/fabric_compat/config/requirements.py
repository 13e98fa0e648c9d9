"""Reads the packages that one file of a project asks for. Files are read as text and never run.

A line that is not understood is skipped. Only a file that cannot be read at all raises a `ValueError`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fabric_compat.config.project import CLAUSES, LIGHTNING_NAME, Pin, read_lines, read_text, split_lines

_NAME = r"[A-Za-z_][\w.-]*"
_REQUIREMENT = (
    rf"(?P<name>{_NAME}) ?(?P<extras>\[[\w, -]*\])? ?(?:@ ?(?P<url>\S+)|\(? ?(?P<spec>[=~!<>][^;()]*?) ?\)?)?"
    r" ?(?:; ?(?P<marker>.*))?"
)
_CONDA_ARCHIVE = r"\S*/(?P<name>[\w.-]+)-(?P<spec>\d[^-/]*)-(?P<build>[^-/]+)\.(?:tar\.bz2|conda)(?:#\S*)?"
_CONDA_SPEC = rf"(?:\S+::)?(?P<name>{_NAME}) ?(?P<spec>{CLAUSES}|(?<= )\d[\w.*]*)?(?:[= ](?P<build>[\w*.]+)(?: \S+)?)?"
_INSTALL_COMMAND = r"\b(?P<tool>pip3?|conda|mamba|micromamba|pipenv|poetry|uv|pdm) (?:install|add) (?P<words>.*)"
_OPTIONS_WITH_VALUE = (
    r"-[rcfinpt]|--(?:requirement|constraint|find-links|(?:extra-)?index-url|channel|name|prefix|file)"
)
_OPTIONS_WITH_VALUE += r"|--(?:target|trusted-host|no-binary|only-binary|group|timeout|cache-dir|upgrade-strategy)"
# "PyTorch Lightning 1.6.5", "pytorch-lightning (v1.6)", a table row or a link. "1.6+" and "1.5 to 1.9" are no pins.
_LIGHTNING_IN_PROSE = (
    rf"(?<![\w./-])(?:pytorch lightning|{LIGHTNING_NAME})(?:\]\([^)]*\))?[ *`:|(]*(?:version:? )?"
    rf"(?P<spec>{CLAUSES}|(?<=[ (`])v?\d\.\d[\w.*]*)"
    r"(?![\w.*]*[ *`)]*(?:\+|(?:to|through|or|and|[-/,\N{EN DASH}]) ?(?:v?\d|later|newer|higher|above|up)))"
)
# A bare version counts after one of these words, after another package's version, or at the start of a list item.
_STATES_A_NEED = (
    r"\b(?:tested|requires?|requirements?|needs?|use[sd]?|using|built|based|developed|implemented|depend\w+)\b"
    r"|\b(?:python|torch|pytorch)\W{1,4}\d|^(?:[-*+|]|\d+\.)\W*$"
)
# What follows one of these words in a sentence is not what the project runs on.
_DOUBT = (
    r"\b(?:not|no|never|avoid|bugs?|br[eo]aks?|broken?|incompatible|from|before|since|until|older|previously"
    r"|if|unless|for (?:example|instance)|such as|e\.g)\b|n't"
)


@dataclass(frozen=True)
class Requirement:
    """A package that a file asks for. The specifier of its pin is empty if any version will do."""

    name: str
    pin: Pin
    extras: str = ""
    marker: str = ""
    url: str = ""
    # The build string of a conda package, which may be empty. It is None for a package that pip installs.
    conda_build: str | None = None


def normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_requirements(path: Path) -> Iterator[Requirement]:
    """Read a requirements, packaging, conda or lock file, choosing the format by the file's name."""
    name = path.name.lower()
    if name in ("poetry.lock", "uv.lock", "pdm.lock") or name.startswith("pylock."):
        return _read_toml_lock(path)
    if name == "pipfile.lock":
        return _read_pipfile_lock(path)
    if name in ("pyproject.toml", "pipfile", "setup.py", "setup.cfg"):
        return _read_packaging_file(path)
    if name.endswith((".yml", ".yaml")):
        return _read_conda_lock(path) if "conda-lock" in name else _read_conda_environment(path)
    return _read_package_list(path)


def read_instructions(path: Path) -> Iterator[Requirement]:
    """Read a README, a Dockerfile or a shell script: its install commands, and the Lightning versions that it names."""
    variables: dict[str, str] = {}
    for number, written in split_lines(read_text(path)):
        line = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], found[0]), written)
        if assignment := re.fullmatch(r"(?:ARG |ENV |export )?(\w+)[= ][\"']?(\d[\w.]{0,20})[\"']?", line):
            variables[assignment[1]] = assignment[2]
        elif image := re.match(r"FROM \S*/pytorch_lightning:(\d\.\d+)", line):
            yield Requirement("pytorch-lightning", Pin(image[1], path, number))
        else:
            for part in re.split(r"&&|;|(?<!e\.g)\.\s", line):
                yield from _read_instruction(part, Pin("", path, number))


def _read_instruction(text: str, place: Pin) -> Iterator[Requirement]:
    if command := re.search(_INSTALL_COMMAND, text):
        if re.search(r"(?i)(?:\bnot|n't|\bnever|\bavoid)\W+(?:\w+\W+)?$", text[: command.start()][-40:]):
            return
        words = re.split(r"[`|]|</| >|\.$", command["words"])[0]
        words = re.sub(rf"(?:^| )(?:{_OPTIONS_WITH_VALUE})[ =]\S+", " ", words)
        is_conda = command["tool"] in ("conda", "mamba", "micromamba")
        # In a sentence such as "pip install timm and run it", only the words with a version are packages for sure.
        is_sentence = re.search(r"\w [Aa]nd |\w (?:to|the|or|if|for|in|with) ", words) is not None
        for word in re.findall(r"\"[^\"]*\"|'[^']*'|[^\s=]+ == \S+|\S+", words):
            found = (_parse_conda if is_conda else _parse_pip)(word.strip("\"',"), place)
            yield from (item for item in found if item.pin.specifier or not is_sentence)
    elif "lightning" in text.lower():
        doubt = re.search(_DOUBT, text, re.IGNORECASE)
        for mention in re.finditer(_LIGHTNING_IN_PROSE, text[: doubt.start()] if doubt else text, re.IGNORECASE):
            has_operator = not mention["spec"].lower().lstrip("v")[0].isdigit()
            if has_operator or re.search(_STATES_A_NEED, text[: mention.start()], re.IGNORECASE):
                yield Requirement("pytorch-lightning", replace(place, specifier=mention["spec"].rstrip(".*")))


def _parse_pip(text: str, place: Pin) -> Iterator[Requirement]:
    if address := re.fullmatch(r"(?:git\+\w+|https?)://\S+", text):
        name = re.search(rf"#egg=({_NAME})|/({_NAME}?)(?:\.git|-\d[^/]*\.whl)?(?:@[\w./-]+)?/?$", address[0])
        if name and (text.startswith("git+") or text.endswith(".whl") or name[1]):
            yield _build_url_requirement(name[1] or name[2], text, place)
    elif (found := re.fullmatch(_REQUIREMENT, text)) and not found["name"].endswith((".txt", ".whl", ".gz", ".zip")):
        if found["url"]:
            yield _build_url_requirement(found["name"], found["url"], place)
        else:
            pin = replace(place, specifier=found["spec"] or "")
            yield Requirement(normalize_name(found["name"]), pin, found["extras"] or "", found["marker"] or "")


def _build_url_requirement(name: str, url: str, place: Pin) -> Requirement:
    tag = re.search(r"@v?(\d+\.\d+(?:\.\d+)?)(?!\.x)", url)
    # `pip freeze` in a conda environment writes paths of the machine that built the package.
    url = url if re.match(r"git\+(?!file)|https?://", url) else ""
    return Requirement(normalize_name(name), replace(place, specifier=tag[1] if tag else ""), url=url)


def _parse_conda(text: str, place: Pin) -> Iterator[Requirement]:
    if found := re.fullmatch(_CONDA_ARCHIVE, text) or re.fullmatch(_CONDA_SPEC, text):
        # `conda list` marks what pip installed with the build pypi_0.
        build = None if found["build"] == "pypi_0" else found["build"] or ""
        yield Requirement(
            normalize_name(found["name"]), replace(place, specifier=found["spec"] or ""), conda_build=build
        )


def _read_package_list(path: Path) -> Iterator[Requirement]:
    """Read pip's requirements format, the output of `pip list` or `conda list`, or a conda spec file."""
    for source, number, text in read_lines(path, set()):
        line, place = re.sub(r"^(?:-e|--editable)[ =]| --?[a-z].*", "", text), Pin("", source, number)
        if listed := re.fullmatch(rf"({_NAME}) (\d\S*)", line):
            yield from _parse_pip(f"{listed[1]}=={listed[2]}", place)
        elif re.match(rf"{_NAME}[= ]\d", line) or re.fullmatch(_CONDA_ARCHIVE, line):
            yield from _parse_conda(line, place)
        elif re.fullmatch(rf"{_NAME}==\S+(?: {_NAME}==\S+)+", line):  # People paste the words of a pip command.
            yield from (item for word in line.split() for item in _parse_pip(word, place))
        else:
            yield from _parse_pip(line, place)


def _read_conda_environment(path: Path) -> Iterator[Requirement]:
    section, pip_indent = "", None
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        line, place = re.split(r"(?:^|\s)#", raw, maxsplit=1)[0].rstrip(), Pin("", path, number)
        if key := re.match(r"[\"']?(\w+)[\"']? *:\s*(?:\[(.*)\])?", line):
            section = key[1]
            for item in re.findall(r"\"[^\"]*\"|'[^']*'|[^,]+", key[2] or "") if section == "dependencies" else ():
                yield from _parse_conda(item.strip("\"' "), place)
        elif section == "dependencies" and (entry := re.fullmatch(r"(\s*)-\s+(.*)", line)):
            text = " ".join(entry[2].strip("\"'").split())
            if pip_indent is not None and len(entry[1]) > pip_indent:
                yield from _parse_pip(text.removeprefix("-e "), place)
            else:
                pip_indent = len(entry[1]) if text.replace(" ", "") == "pip:" else None
                yield from _parse_conda(text, place)


def _read_packaging_file(path: Path) -> Iterator[Requirement]:
    """Read the required dependencies of `pyproject.toml`, `Pipfile`, `setup.py` or `setup.cfg`."""
    table, in_list = "", False
    for number, line in split_lines(read_text(path)):
        place = Pin("", path, number)
        start = re.search(r"(?:\binstall_requires|^dependencies|^(?i:requirements|required|requires)) ?= ?(.*)", line)
        if header := re.fullmatch(r"\[+ ?([\w.-]+) ?\]+", line):
            table, in_list = header[1], False
        elif table in ("packages", "tool.poetry.dependencies"):
            yield from _parse_table_entry(line, place)
        elif table == "options" and (start or in_list):
            in_list = bool(start) or not re.match(r"\w+ ?=(?!=)", line)
            yield from _parse_pip(start[1] if start else line, place) if in_list else ()
        elif table in ("", "project") and (in_list or (start and start[1].startswith("["))):
            in_list = True
            for token in re.findall(r"\"[^\"]*\"|'[^']*'|\]", start[1] if start else line):
                in_list = in_list and token != "]"
                yield from _parse_pip(token[1:-1], place) if in_list else ()


def _parse_table_entry(line: str, place: Pin) -> Iterator[Requirement]:
    entry = re.fullmatch(rf"[\"']?({_NAME})[\"']? ?= ?(.*)", line)
    if entry and not re.search(r"\bpath ?=|\boptional ?= ?true", entry[2]):
        fields = dict(re.findall(r"(?:^|(\w+) ?= ?)[\"']([^\"']*)[\"']", entry[2]))
        if "git" in fields:
            revision = "".join(f"@{fields[key]}" for key in ("tag", "rev", "ref", "branch") if key in fields)
            yield _build_url_requirement(entry[1], f"git+{fields['git']}{revision}", place)
        else:
            specifier = fields.get("", fields.get("version", "")).strip()
            yield Requirement(normalize_name(entry[1]), replace(place, specifier="" if specifier == "*" else specifier))


# A lock file can have a megabyte of hashes. Patterns find its entries far faster than a parser, and give their lines.
def _find_entries(path: Path, pattern: str) -> Iterator[tuple[re.Match[str], Pin]]:
    text, number, position = read_text(path), 1, 0
    for found in re.finditer(pattern, text):
        number += text.count("\n", position, found.start("spec"))
        position = found.start("spec")
        yield found, Pin(f"=={found['spec']}", path, number)


def _read_toml_lock(path: Path) -> Iterator[Requirement]:
    pattern = r"\n[ \t]*name\s*=\s*[\"'](?P<name>\w[\w.-]*)[\"'].*\n(?:(?!\s*(?:\[|name\b)).*\n){0,8}?"
    for found, pin in _find_entries(path, pattern + r"[ \t]*version\s*=\s*[\"'](?P<spec>[^\"'\n]+)"):
        yield Requirement(normalize_name(found["name"]), pin)


def _read_pipfile_lock(path: Path) -> Iterator[Requirement]:
    for found, pin in _find_entries(
        path, r'"(?P<name>\w[\w.-]*)"\s*:\s*\{[^{}]*?"version"\s*:\s*"==(?P<spec>[^"\n]+)"'
    ):
        yield Requirement(normalize_name(found["name"]), pin)


def _read_conda_lock(path: Path) -> Iterator[Requirement]:
    """Read the entries of `conda-lock.yml`, whose keys come in either order and once for each platform."""
    entries: list[dict[str, tuple[str, int]]] = [{}]
    indent = 0
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if field := re.match(r"( *)(- +)?(\w+): *[\"']?([^\s\"']*)", line):
            if field[2]:
                entries.append({})
                indent = field.start(3)
            if field.start(3) == indent:
                entries[-1][field[3]] = field[4], number
    for entry in entries:
        if re.fullmatch(_NAME, entry.get("name", ("",))[0]) and "version" in entry:
            archive = re.fullmatch(_CONDA_ARCHIVE, entry.get("url", ("",))[0])
            pin = Pin(f"=={entry['version'][0]}", path, entry["version"][1])
            yield Requirement(normalize_name(entry["name"][0]), pin, conda_build=archive["build"] if archive else None)
