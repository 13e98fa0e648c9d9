"""Read the JSON and TOML files beside the weights, and format their values for messages."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fabric_compat.utils.files import FileTooLargeError, parse_toml, read_limited

# The index of a model with a trillion parameters takes about 15 MiB.
MAX_JSON_BYTES = 128 * 2**20
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 100
_LFS_START = b"version https://git-lfs"


def check_not_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_START):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_json(path: Path) -> dict[str, object]:
    return _parse(path, _read_text(path, MAX_JSON_BYTES), json.loads, "JSON")


def read_toml(path: Path) -> dict[str, object]:
    lines = _read_text(path, MAX_TOML_BYTES).splitlines()
    # The parser's time and memory grow with the square of the dots in a key.
    if any(line.count(".") > MAX_DEPTH and not line.lstrip().startswith("#") for line in lines):
        raise ValueError(f"{path} has a line with more than {MAX_DEPTH} dots. Put each rule on a line of its own.")
    return _parse(path, "\n".join(lines), parse_toml, "TOML")


def _read_text(path: Path, limit: int) -> str:
    try:
        data = read_limited(path, limit)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except FileTooLargeError as error:
        raise ValueError(f"{path} is {error}. Check that it is the right file.") from None
    check_not_lfs_pointer(path, data)
    # Names of tensors and settings are ASCII, so a comment in another encoding does no harm.
    return data.decode(json.detect_encoding(data), errors="replace")


def _parse(path: Path, text: str, parse: Callable[[str], object], language: str) -> dict[str, object]:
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
        line = f", in {format_value(lines[int(numbers[-1]) - 1])}" if numbers else ""
        raise ValueError(f"{path} is not valid {language}: {error}{line}. Correct it, or copy it again.") from None
    if not isinstance(table, dict):
        raise ValueError(f"{path} must hold names and their values, in braces, but holds {format_value(table)}.")
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH):
        inside = (
            value for container in level for value in (container.values() if isinstance(container, dict) else container)
        )
        level = [value for value in inside if isinstance(value, (dict, list))]
    if level:
        raise too_deep
    return table


def normalize_keys(table: Mapping[str, object]) -> dict[str, object]:
    """Return the table with lower-case keys. Of two keys that differ only in case, the lower-case one counts."""
    loose = {str(name).strip().lower().replace("-", "_"): value for name, value in table.items()}
    return {name: table.get(name, value) for name, value in loose.items()}


def format_value(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 120
    return short.repr(value)


def format_key(key: str) -> str:
    """Return a tensor's key for a message. One with a newline or another control character is quoted."""
    return key if key.isprintable() else repr(key)


def format_some(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    return ", ".join(map(format_key, listed[:most])) + f" and {len(listed) - most} more" * (len(listed) > most)
