"""Write a checkpoint so that a kill or a full disk leaves the previous file intact."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import fsspec
import torch

from fabric_compat.utils.atomic import replace_file, replace_remote_file

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def to_local_path(target: str | os.PathLike[str]) -> Path | None:
    """Return the path on this machine, or `None` for the URL of another file system."""
    text = os.fspath(target)
    if text.startswith(("file://", "local://")):
        return Path(fsspec.core.url_to_fs(text)[1])
    return None if "://" in text else Path(text).expanduser()


def save_file(content: object, target: str | os.PathLike[str]) -> None:
    path = to_local_path(target)
    if path is None:
        _save_remote(content, os.fspath(target))
        return
    try:
        _save_local(content, Path(os.path.realpath(path)))
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"Cannot save a checkpoint: {error.strerror}", os.fspath(target)) from None


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def _save_local(content: object, path: Path) -> None:
    # /dev/null or a pipe must not be replaced. A folder or a read-only file fails here, as it does with `torch.save`.
    # In a read-only folder, a file can only be written in place.
    if path.exists() and not (path.is_file() and _is_writable(path) and _is_writable(path.parent)):
        with path.open("wb") as file:
            _stream(content, file)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file(path) as file:
        _stream(content, file)


def check_not_folder(files: AbstractFileSystem, path: str, url: str) -> None:
    # Not `isdir`, which is true of every web address.
    with suppress(FileNotFoundError):
        if files.info(path)["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "A checkpoint is a file, and this is a folder", url)


def _save_remote(content: object, url: str) -> None:
    files, path = fsspec.core.url_to_fs(url)
    check_not_folder(files, path, url)
    with replace_remote_file(files, path) as file:
        _stream(content, file)


class _Writer:
    """A file wrapper that records why a write failed, which torch hides behind its own error."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self.file.write(data)
            except BaseException as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def _stream(content: object, file: IO[bytes]) -> None:
    writer: Any = _Writer(file)
    torch.save(content, writer)
    if writer.error is not None:
        raise writer.error
