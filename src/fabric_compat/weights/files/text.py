"""Reading the JSON and TOML files beside the weights, and showing what they hold in a message."""

from __future__ import annotations

import json
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

# The index of a model with a trillion parameters takes about 15 MiB.
MAX_JSON_BYTES = 128 * 2**20
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 100
_LFS_START = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_START):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_json(path: Path) -> dict[str, Any]:
    return _parsed(path, _text_of(path, MAX_JSON_BYTES), json.loads, "JSON")


def read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    lines = _text_of(path, MAX_TOML_BYTES).splitlines()
    # The parser's time and memory grow with the square of the dots in a key.
    if any(line.count(".") > MAX_DEPTH and not line.lstrip().startswith("#") for line in lines):
        raise ValueError(f"{path} has a line with more than {MAX_DEPTH} dots. Put each rule on a line of its own.")
    return _parsed(path, "\n".join(lines), tomllib.loads, "TOML")


def _text_of(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise ValueError(f"{path} is larger than {limit // 2**20} MiB. Check that it is the right file.")
    refuse_lfs_pointer(path, data)
    # Names of tensors and settings are ASCII, so a comment in another encoding does no harm.
    return data.decode(json.detect_encoding(data), errors="replace")


def _parsed(path: Path, text: str, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
    too_deep = ValueError(f"{path} is nested more than {MAX_DEPTH} levels deep. Check that it is the right file.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Fill it in, or copy it again.")
    try:
        table = parse(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        # The line shows what the parser's message does not: a comment, a fence of Markdown, an invisible character.
        numbers, lines = re.findall(r"line (\d+),? column", str(error)), text.split("\n")
        line = f", in {shown(lines[int(numbers[-1]) - 1])}" if numbers else ""
        raise ValueError(f"{path} is not valid {language}: {error}{line}. Correct it, or copy it again.") from None
    if not isinstance(table, dict):
        raise ValueError(f"{path} must hold names and their values, in braces, but holds {shown(table)}.")
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        inside = (
            value for container in level for value in (container.values() if isinstance(container, dict) else container)
        )
        level = [value for value in inside if isinstance(value, (dict, list))]
    if level:
        raise too_deep
    return table


def settings_of(table: Mapping[Any, Any]) -> dict[str, Any]:
    """The table under lower-case names. Where two differ only in case, the one in lower case counts."""
    loose = {str(name).strip().lower().replace("-", "_"): value for name, value in table.items()}
    return {name: table.get(name, value) for name, value in loose.items()}


def shown(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    return short.repr(value)


def some_of(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)
