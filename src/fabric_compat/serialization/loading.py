"""Read a checkpoint with torch's weights-only loader or, if that refuses it, with our restricted unpickler."""

from __future__ import annotations

import io
import os
import pickle
import re
import struct
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch.serialization import MAGIC_NUMBER

from fabric_compat.config.settings import checkpoints_are_trusted
from fabric_compat.serialization.plain import RefusedGlobal
from fabric_compat.serialization.saving import check_not_folder, to_local_path
from fabric_compat.serialization.unpickling import make_refusal, pickle_module


class CorruptCheckpoint(pickle.UnpicklingError, RuntimeError, EOFError):
    """A damaged file.

    It has every type that `torch.load` raised for one, since programs catch those to start afresh.
    """


_ZIP_START = b"PK\x03\x04"
_OLDEST_STARTS = tuple(pickle.dumps(MAGIC_NUMBER, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1))
# The oldest format has no checksum, so only the type of an error can tell that the file is to blame.
_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, struct.error, UnicodeDecodeError, LookupError)


def load_file(
    source: str | os.PathLike[str], map_location: object = "cpu", *, weights_only: bool = False, trusted: bool = False
) -> object:
    name = os.fspath(source)
    path = to_local_path(source)
    if path is not None:
        return _load(path, name, map_location, weights_only, trusted)
    # A local copy, because the file may be read twice and not every file system can seek.
    with tempfile.TemporaryDirectory(prefix="fabric-compat-") as folder:
        files, remote = fsspec.core.url_to_fs(name)
        path = Path(folder, "checkpoint")
        if files.exists(remote):
            check_not_folder(files, remote, name)
            files.get_file(remote, str(path))
        return _load(path, name, map_location, weights_only, trusted)


def _load(path: Path, name: str, map_location: object, weights_only: bool, trusted: bool) -> object:
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {name}.")
    with path.open("rb") as file:
        return load_stream(file, name, map_location, weights_only=weights_only, trusted=trusted)


def load_file_or_stream(source: str | os.PathLike[str] | IO[bytes], map_location: object, **policy: bool) -> object:
    if isinstance(source, (str, os.PathLike)):
        return load_file(source, map_location, **policy)
    return load_stream(io.BytesIO(source.read()), "The stream", map_location, **policy)


def load_stream(
    file: IO[bytes], name: str, map_location: object, *, weights_only: bool = False, trusted: bool = False
) -> object:
    start = file.read(64)
    if not start.startswith((_ZIP_START, *_OLDEST_STARTS)):
        raise _make_corruption_error(file, name, "it does not start like a file from torch.save")
    try:
        return _unpickle(file, map_location, weights_only, trusted or checkpoints_are_trusted())
    except Exception as error:
        # Programs overwrite a file that is reported as corrupt, so an intact file must never be reported that way.
        cause = (
            _find_damage_in_archive(file, error)
            if start.startswith(_ZIP_START)
            else _find_damage_in_oldest_format(error)
        )
        if cause is not None:
            raise _make_corruption_error(file, name, cause) from error
        if isinstance(error, RefusedGlobal):
            raise pickle.UnpicklingError(f"{name} was not loaded: {error}") from None
        raise


def _unpickle(file: IO[bytes], map_location: Any, weights_only: bool, trusted: bool) -> object:
    if weights_only or not trusted:
        file.seek(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol|.*looks like a TorchScript archive")
                return torch.load(file, map_location, weights_only=True)
        except pickle.UnpicklingError as error:
            if weights_only:
                found = re.search(r"GLOBAL (\S+)", str(error))
                what = found[1] if found else "what it holds, which is more than tensors and containers"
                raise RefusedGlobal(f"weights_only=True does not admit {what}.") from None
        except RuntimeError as error:
            if "TorchScript" not in str(error):
                raise
            raise make_refusal("a TorchScript program", "which is code") from None
    file.seek(0)
    return torch.load(file, map_location, pickle_module=pickle_module(trusted=trusted), weights_only=False)


def _find_damage_in_archive(file: IO[bytes], error: Exception) -> str | None:
    """Say what is wrong with the file, if anything. torch writes a checksum of the pickle, but does not check it."""
    if "PytorchStreamReader" in str(error):
        return _first_sentence(error)
    try:
        with zipfile.ZipFile(file) as archive:
            index = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
            if index is None:
                return "it is a zip archive of something else"
            if index.CRC:
                archive.read(index)
    except Exception as problem:  # zipfile has a different error for each field that can be wrong.
        return _first_sentence(problem)
    return None


def _find_damage_in_oldest_format(error: Exception) -> str | None:
    return _first_sentence(error) if isinstance(error, _DAMAGE) and not isinstance(error, RefusedGlobal) else None


def _first_sentence(error: Exception) -> str:
    return str(error).split(". ")[0].strip().rstrip(".") or "it ends too early"


def _make_corruption_error(file: IO[bytes], name: str, cause: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(
        f"{name} ({file.seek(0, os.SEEK_END)} bytes) is corrupt, cut short or not a checkpoint: {cause}. "
        "Use an earlier checkpoint, or copy the file again."
    )
