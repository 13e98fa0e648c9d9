"""Every file operation of a checkpoint, on a disk or in an object store."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from fabric_compat.utils.atomic import publish_file, sync_folder

T = TypeVar("T")
_SYNC_BYTES = 2**25


class HelperThread(ThreadPoolExecutor):
    """Does some work beside a write."""

    def __init__(self) -> None:
        super().__init__(1)

    def try_to_start(self, work: Callable[[], T]) -> Future[T] | None:
        try:
            return self.submit(work)
        except RuntimeError:  # The interpreter is ending.
            return None


def _write_and_sync_meanwhile(file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> None:
    """Keep the disk busy from the start. The system would wait for the last sync before it writes anything."""
    syncs: list[Future[None]] = []
    with HelperThread() as helper:
        unsynced = 0
        for piece in pieces:
            file.write(piece)
            unsynced += len(piece)
            if unsynced >= _SYNC_BYTES and (not syncs or syncs[-1].done()):
                syncs += filter(None, [helper.try_to_start(partial(os.fsync, file.fileno()))])
                unsynced = 0
    for sync in syncs:
        sync.result()  # The system reports a failed write to only one sync.


class Storage:
    """Paths are relative to one folder."""

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._files, self._root = fsspec.core.url_to_fs(url, **options)
        self._is_local = isinstance(self._files, LocalFileSystem)

    @property
    def is_local(self) -> bool:
        return self._is_local

    def locate(self, url: str) -> str:
        """Return `url`, which this object was made from, or the absolute path if the working directory has changed."""
        is_relative = self._is_local and "://" not in url and not os.path.isabs(os.path.expanduser(url))
        return self._root if is_relative and os.path.abspath(url) != os.path.normpath(self._root) else url

    def forget_listings(self) -> None:
        """Make the next call ask the store again, because other processes write there too."""
        self._files.invalidate_cache()

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path) if path else str(self._root)

    def is_same(self, other: Storage) -> bool:
        if self._is_local and other._is_local:
            return bool(os.path.realpath(self._root) == os.path.realpath(other._root))
        return bool((self._files.protocol, self._root) == (other._files.protocol, other._root))

    def names(self, folder: str = "") -> list[str]:
        self.forget_listings()
        try:
            paths = (
                os.listdir(self._full(folder)) if self._is_local else self._files.ls(self._full(folder), detail=False)
            )
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def size(self, path: str) -> int:
        return int(self._files.size(self._full(path)))

    def open(self, path: str) -> IO[bytes]:
        return self._files.open(self._full(path), "rb")  # type: ignore[no-any-return]

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def write(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        """When this returns, the file is on the disk, and so are the folders that lead to it."""
        full = self._full(path)
        if not self._is_local:
            with self._files.open(full, "wb") as file:
                for piece in pieces:
                    file.write(piece)
            return
        _make_folder(os.path.dirname(full))
        with open(full, "wb") as file:
            _write_and_sync_meanwhile(file, pieces)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(os.path.dirname(full))

    def publish(self, path: str, content: bytes, draft: str, *, replaces: bool) -> None:
        """Make a file appear atomically. On a disk, only one of several writers can create it."""
        if not self._is_local:
            self._files.pipe_file(self._full(path), content)
            return
        self.write(draft, [content])
        publish_file(self._full(draft), self._full(path), overwrite=replaces)

    def remove(self, path: str, *, durably: bool = False) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._full(path))
        if durably and self._is_local:
            sync_folder(os.path.dirname(self._full(path)))

    def remove_if_empty(self, folder: str) -> None:
        if self._is_local:  # Elsewhere a folder is only the beginning of its files' names.
            with suppress(OSError):
                os.rmdir(self._full(folder))


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)
