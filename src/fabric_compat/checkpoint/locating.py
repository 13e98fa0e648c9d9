"""Find the checkpoints that a path names: those of a run, or a single one."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping

from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath
from fabric_compat.checkpoint.store.directory import CheckpointDirectory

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
