"""Find and read a checkpoint in one process, without a template and without a `Checkpoint`."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress

from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath
from fabric_compat.checkpoint.state.restoring import Restore, RetiredCheckpointError
from fabric_compat.checkpoint.store.directory import CheckpointDirectory
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.utils.types import StateDict

PathLike = str | os.PathLike[str]


def open_parent_directory(info: CheckpointInfo, options: Mapping[str, object]) -> CheckpointDirectory:
    directory, name = posixpath.split(info.prefix)
    return CheckpointDirectory(directory or ".", name, options)


def find_checkpoints(
    location: PathLike, name: str = "ckpt", options: Mapping[str, object] = {}
) -> tuple[CheckpointDirectory, list[int]]:
    """Return the folder of a run and its numbers, newest first. The path of one checkpoint gives only that one."""
    folder = CheckpointDirectory(path := safe_normpath(location), name, options)
    if numbers := sorted(folder.commits(), reverse=True):
        return folder, numbers
    if not folder.is_checkpoint_itself():
        raise FileNotFoundError(f"No checkpoint found at {path}")
    info = CheckpointInfo.from_path(os.path.abspath(path) if path == "." else path)
    return open_parent_directory(info, options), [info.number]


def load_state_dict(
    base_directory: PathLike, *, checkpoint_name: str = "ckpt", storage_options: Mapping[str, object] | None = None
) -> StateDict:
    """Read the main state of a checkpoint as plain values, in one process.

    Args:
        base_directory: A folder, whose newest intact checkpoint is read, or the path of one checkpoint.
        checkpoint_name: The name that was given to `Checkpoint`.
        storage_options: Options for the file system of fsspec.

    Raises:
        FileNotFoundError: If there is no checkpoint.
    """
    while True:
        folder, numbers = find_checkpoints(base_directory, checkpoint_name, storage_options or {})
        with suppress(RetiredCheckpointError):
            return Restore({}, Coordinator()).run_on_newest_intact(folder, numbers)[1]  # type: ignore[return-value]
