"""Write files and folders so that a reader, even after a crash, finds either the old content or all of the new."""

from __future__ import annotations

import glob
import os
import posixpath
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Wait until the entries of a folder, or the content of a file, are on the disk."""
    with suppress(OSError):  # Windows and some network file systems cannot do this.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_temporary_name() -> str:
    # Hidden and without the target's suffix, so that a program's search for its latest checkpoint never finds it.
    return f".fabric-compat-{secrets.token_hex(8)}.tmp"


@contextmanager
def replace_file(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` in one step, with the same mode, if the block succeeds.

    `durable=False` does not wait for the disk, which suits a status file that only running processes read.
    """
    temporary = path.with_name(make_temporary_name())
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, temporary)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


@contextmanager
def replace_remote_file(files: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """Do what `replace_file` does on a file system of fsspec, and create the folder if it is missing."""
    folder = posixpath.dirname(path)
    temporary = posixpath.join(folder, make_temporary_name())
    files.makedirs(folder, exist_ok=True)
    try:
        with files.open(temporary, "wb") as file:
            yield file
        if glob.has_magic(path):  # `mv` would read `run[1]/last.pt` as a pattern.
            files.cp_file(temporary, path)
            files.rm_file(temporary)
        else:
            files.mv(temporary, path)
    except BaseException:
        with suppress(OSError):
            files.rm_file(temporary)
        raise


def publish_file(draft: str, target: str, *, overwrite: bool) -> None:
    """Make the finished file `draft` appear as `target` in one step.

    Without `overwrite`, only one of several writers succeeds and the others get a `FileExistsError`, provided that
    the file system has hard links. `draft` may then remain, for the caller to remove.
    """
    if overwrite or not _try_to_link(draft, target):
        os.replace(draft, target)
    sync_folder(os.path.dirname(target))


def _try_to_link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # Not every file system has hard links.
        return False
    return True


@contextmanager
def replace_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `target`, with the same mode, if the block succeeds.

    `target` must have its links resolved. Checking it and syncing the new files are left to the end of the block.
    The swap takes two renames. If a process dies between them, the next call puts the old folder back.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:100]}.fabric-compat-"
    for stale in target.parent.glob(f"{glob.escape(prefix)}*"):
        _clean_up_if_abandoned(stale, target)
    (work := target.with_name(prefix + secrets.token_hex(8))).mkdir()
    try:
        with (work / "starting").open("wb") as lock:
            if _try_to_lock(lock):
                (work / "starting").rename(work / "lock")
            (new := work / "new").mkdir()
            yield new
            if target.exists():
                shutil.copymode(target, new)
                target.rename(work / "old")
            new.rename(target)
            sync_folder(target.parent)
    finally:
        _clean_up(work, target)


def _clean_up(work: Path, target: Path) -> None:
    if (work / "old").exists() and not target.exists():  # The swap ended between its two renames.
        (work / "old").rename(target)
    shutil.rmtree(work, ignore_errors=True)


def _clean_up_if_abandoned(work: Path, target: Path) -> None:
    with suppress(OSError), (work / "lock").open("r+b") as lock:
        if _try_to_lock(lock):
            # Where locks do not reach other machines, the owner may be alive. The rename keeps it from publishing
            # half a folder.
            _clean_up(work.rename(work.with_name(f"{work.name}-")), target)


def _try_to_lock(file: IO[bytes]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
