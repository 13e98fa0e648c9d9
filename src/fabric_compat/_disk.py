"""Making a change to a folder last through a crash."""

from __future__ import annotations

import os
from contextlib import suppress


def sync_folder(folder: str | os.PathLike[str]) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
