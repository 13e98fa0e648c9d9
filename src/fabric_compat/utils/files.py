"""Read the small files that users point us at, without running out of memory on a wrong one."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from fabric_compat.utils.types import Json


class FileTooLargeError(ValueError):
    """Its text is a phrase such as "larger than 10 MiB", for the caller's message: `f"{path} is {error}."`."""


def read_limited(path: Path, limit: int) -> bytes:
    """Return the content of a file, or raise `FileTooLargeError` if it has more than `limit` bytes."""
    with path.open("rb") as file:
        # A pipe or a device reports no size, so the read is bounded too.
        if os.fstat(file.fileno()).st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise FileTooLargeError(f"larger than {limit // 2**20} MiB")
    return data


def parse_toml(text: str) -> Json:
    """Parse TOML on any supported Python. Invalid text raises a `ValueError`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)
