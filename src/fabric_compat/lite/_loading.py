"""Reading a checkpoint: torch's weights-only loader first, then our restricted unpickler."""

from __future__ import annotations

import os
import pickle
import struct
import tempfile
import warnings
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from fabric_compat._settings import checkpoints_are_trusted
from fabric_compat.lite._saving import local_path
from fabric_compat.lite._unpickling import RefusedGlobal, pickle_module


class CorruptCheckpoint(pickle.UnpicklingError, RuntimeError, EOFError):
    """Has each type that `torch.load` raised for a damaged file, since programs catch them to start afresh."""


_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, struct.error, UnicodeDecodeError, LookupError, OSError)


def load_file(
    source: str | os.PathLike[str], map_location: Any = "cpu", *, weights_only: bool = False, trusted: bool = False
) -> Any:
    name = os.fspath(source)
    path = local_path(source)
    if path is not None:
        return _load(path, name, map_location, weights_only, trusted)
    # A local copy, because the file may be read twice and not every file system can seek.
    with tempfile.TemporaryDirectory(prefix="fabric-compat-") as folder:
        files, remote = fsspec.core.url_to_fs(name)
        path = Path(folder, "checkpoint")
        if files.exists(remote):
            files.get_file(remote, str(path))
        return _load(path, name, map_location, weights_only, trusted)


def _load(path: Path, name: str, map_location: Any, weights_only: bool, trusted: bool) -> Any:
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {name}.")
    with path.open("rb") as file:
        return load_stream(file, name, map_location, weights_only=weights_only, trusted=trusted)


def load_stream(
    file: IO[bytes], name: str, map_location: Any, *, weights_only: bool = False, trusted: bool = False
) -> Any:
    try:
        if weights_only or not (trusted or checkpoints_are_trusted()):
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected pickle protocol")
                    return torch.load(file, map_location, weights_only=True)
            except pickle.UnpicklingError as error:
                if weights_only:
                    raise RefusedGlobal(f"weights_only=True does not admit it. {error}") from None
            file.seek(0)
        unpickling = pickle_module(trusted=trusted or checkpoints_are_trusted())
        return torch.load(file, map_location, pickle_module=unpickling, weights_only=False)
    except RefusedGlobal as error:
        raise pickle.UnpicklingError(f"{name} was not loaded: {error}") from None
    except _DAMAGE as error:
        cause = str(error).split(". ")[0].strip().rstrip(".") or "it ends too early"
        raise CorruptCheckpoint(
            f"{name} ({file.seek(0, os.SEEK_END)} bytes) is corrupt, cut short or not a checkpoint: {cause}. "
            "Use an earlier checkpoint, or copy the file again."
        ) from error
