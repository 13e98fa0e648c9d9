"""The names of checkpoints."""

from __future__ import annotations

import os
import posixpath
import re
from typing import NamedTuple


def safe_normpath(path: str | os.PathLike[str]) -> str:
    """Normalise a path, and leave a leading `scheme://` or `cache::scheme://` as it is."""
    found = re.fullmatch(r"((?:.*::)?[A-Za-z][\w+.-]*://)?(.*)", os.fspath(path), re.DOTALL)
    assert found is not None
    scheme, rest = found[1] or "", found[2]
    return scheme + (posixpath.normpath(rest) if rest or not scheme else "")


class CheckpointInfo(NamedTuple):
    """A checkpoint's path, split before its number."""

    prefix: str
    number: int

    @classmethod
    def from_path(cls, checkpoint: str | os.PathLike[str]) -> CheckpointInfo:
        found = re.fullmatch(r"(.*)-(0|[1-9][0-9]*)/*", os.fspath(checkpoint), re.DOTALL)
        if found is None:
            raise ValueError(f"Invalid checkpoint format: {os.fspath(checkpoint)!r} does not end in `-<number>`.")
        return cls(found[1], int(found[2]))

    def __str__(self) -> str:
        return f"{self.prefix}-{self.number}"
