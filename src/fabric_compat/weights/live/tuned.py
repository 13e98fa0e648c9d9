"""Read fine-tuned weights from a mapping, a file or a checkpoint, as tensors that an export can write."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fabric_compat.config.releases import KEY_PREFIX_PATTERN
from fabric_compat.utils.tensors import view_as_bytes
from fabric_compat.weights.files.folder import SUFFIX
from fabric_compat.weights.files.tensors import Bytes, TensorEntry, read_header
from fabric_compat.weights.files.text import format_some, format_value
from fabric_compat.weights.live.slices import CODES

# What the wrappers of old Lightning releases and `torch.compile` put in a key.
_WRAPPERS = re.compile(rf"{KEY_PREFIX_PATTERN}|(?<![^.])_orig_mod\.")


def read_tuned_tensors(weights: object) -> dict[str, TensorEntry]:
    if isinstance(weights, (str, os.PathLike)):
        if (path := Path(weights).expanduser()).suffix == SUFFIX:
            return {tensor.key: tensor for tensor in read_header(path).tensors}
        weights = _load_from_checkpoint(weights) if path.is_dir() or "://" in str(weights) else _load(path)
    if not isinstance(weights, Mapping):
        raise ValueError(
            f"weights is a {type(weights).__name__}. Pass a file, or `model.state_dict()` taken on every rank."
        )
    plain = {_WRAPPERS.sub("", str(key)): value for key, value in _find_state_dict(weights).items()}
    return {key: make_entry(key, value) for key, value in plain.items()}


def _load(path: Path) -> object:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Pass what `save` wrote, or the state_dict itself.")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and plain values. "
            "Read it with Lite's `load`, and pass the model's state_dict from it."
        ) from error


def _load_from_checkpoint(location: str | os.PathLike[str]) -> object:
    from fabric_compat.checkpoint.exporting import ModelExport
    from fabric_compat.checkpoint.locating import find_checkpoints

    try:
        folder, numbers = find_checkpoints(location)
    except FileNotFoundError as error:
        raise ValueError(f"{error}. Pass the folder of a `Checkpoint`, a file, or the state_dict itself.") from None
    with ModelExport(folder, numbers[0], None) as model:
        if model.frozen:
            raise ValueError(
                f"{folder.path(numbers[0])} was saved with skip_frozen=True, and lacks {format_some(model.frozen)}. "
                "Restore it into the model, and pass the model's state_dict."
            )
        return {key: model.read_tensor(key) for key in model.tensors}


def _is_array(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def _find_state_dict(saved: Mapping[Any, Any]) -> Mapping[object, object]:
    """Return the mapping itself, or the model's entry in a checkpoint such as `{"model": ..., "optimizer": ...}`."""
    inner = [
        key
        for key, tensor in saved.items()
        if isinstance(tensor, Mapping) and tensor and all(map(_is_array, tensor.values()))
    ]
    if len(inner) > 1:
        raise ValueError(f"weights holds several state_dicts: {format_some(map(repr, inner))}. Pass the one to export.")
    return saved[inner[0]] if inner else saved


def make_entry(key: str, value: Any) -> TensorEntry:
    if not _is_array(value):
        raise ValueError(f"weights[{key!r}] is {format_value(value)}, not a tensor. Pass only the model's state_dict.")
    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
    if hasattr(tensor, "to_local") or hasattr(tensor, "local_shards"):
        raise ValueError(
            f"weights[{key!r}] is sharded. Gather it on every rank, as the state_dict of a model that Lite has set up "
            "does, and export on one."
        )
    if tensor.is_meta or tensor.layout != torch.strided or str(tensor.dtype) not in CODES:
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise ValueError(f"weights[{key!r}] ({kind}) cannot be written. Pass dense tensors that hold values.")
    return TensorEntry(key, CODES[str(tensor.dtype)], tuple(tensor.shape), tensor.nbytes, LiveBytes(tensor))


@dataclass(eq=False)
class LiveBytes:
    """Returns the bytes of a tensor that this process holds."""

    tensor: torch.Tensor

    def __call__(self) -> Bytes:
        return view_as_bytes(self.tensor.detach().cpu()).numpy()
