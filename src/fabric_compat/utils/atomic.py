"""Making a change to a file or a folder last through a crash."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def sync_folder(folder: str | os.PathLike[str]) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def temporary_name() -> str:
    # Hidden and without the target's suffix, so that a program's search for its latest checkpoint never finds it.
    return f".fabric-compat-{secrets.token_hex(8)}.tmp"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """What the block writes takes the place of `path` in one step, and with its mode, if the block succeeds."""
    temporary = path.with_name(temporary_name())
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)
