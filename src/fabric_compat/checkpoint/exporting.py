"""Read one model from a checkpoint, and write it as a file of its own."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fabric_compat.checkpoint.store.directory import CheckpointDirectory
from fabric_compat.checkpoint.store.reader import CheckpointReader
from fabric_compat.checkpoint.store.values import FrozenRef, TensorRef, read_outline
from fabric_compat.utils.atomic import replace_file, sync_folder
from fabric_compat.utils.tree import children, leaves, rebuild
from fabric_compat.utils.types import StateDict


class ModelExport(CheckpointReader):
    """One model of the main state. Shards are joined, whichever strategy saved them.

    Args:
        folder: The run.
        number: The checkpoint.
        field: The model's key, with dots between nested keys. The default is `model`, or else the only model.
    """

    def __init__(self, folder: CheckpointDirectory, number: int, field: str | None) -> None:
        super().__init__(folder, number, folder.read_commit(number), 0)
        models = dict(_list_models(read_outline(self.tree["state"]), ""))
        if field is None and ("model" in models or len(models) == 1):
            field = "model" if "model" in models else next(iter(models))
        if field not in models:
            problem = "none is called 'model'" if field is None else f"{field!r} is not one of them"
            names = ", ".join(map(repr, models)) or "none"
            raise ValueError(
                f"The models in {folder.path(number)} are: {names}, and {problem}. Name the field to read."
            )
        self._outline = models[field]
        self.tensors = {key: value for key, value in self._outline.items() if isinstance(value, TensorRef)}
        self.frozen = [key for key, value in self._outline.items() if isinstance(value, FrozenRef)]
        self.size = sum(map(_count_bytes, self.tensors.values()))

    def read_tensor(self, key: str) -> Tensor:
        """Return a dense, row-major tensor."""
        return torch.as_tensor(self.read(self.tensors[key])).to_dense().contiguous()

    def write(self, path: Path, on_read: Callable[[int], object]) -> list[str]:
        """Write the model's `state_dict`, and return the keys that the file lacks."""

        def read(stored: TensorRef) -> object:
            value = self.read(stored)
            on_read(_count_bytes(stored))
            return value

        is_safetensors = path.suffix.lower() == ".safetensors"
        state = copy.copy(self._outline)
        left_out = [key for key in state if key in self.frozen or (is_safetensors and key not in self.tensors)]
        for key in left_out:
            del state[key]
        state.update({key: _read_nested(value, read) for key, value in state.items()})
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            if is_safetensors:
                _write_safetensors(state, file.name)
            else:
                torch.save(state, file)
        return left_out


def _count_bytes(stored: TensorRef) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize


def _read_nested(value: object, read: Callable[[TensorRef], object]) -> object:
    """Read a tensor, or those inside a layer's extra state."""
    if isinstance(value, TensorRef):
        return read(value)
    if not any(isinstance(leaf, TensorRef) for leaf in leaves(value)):
        return value
    return rebuild(value, {key: _read_nested(item, read) for key, item in (children(value) or {}).items()})


def _write_safetensors(state: StateDict, path: str) -> None:
    from safetensors.torch import save_file

    tensors = {key: torch.as_tensor(value).to_dense().contiguous() for key, value in state.items()}
    mode = os.stat(path).st_mode
    save_file(tensors, path, {"format": "pt"})
    # safetensors puts a new, private file in the place of the one that is open.
    os.chmod(path, mode)
    sync_folder(path)


def _list_models(value: object, name: str) -> Iterator[tuple[str, StateDict]]:
    """Yield each `state_dict` of a module, and each other mapping that holds only tensors, with its dotted name."""
    if not isinstance(value, (dict, list, tuple)) or (isinstance(value, dict) and "with_gradients" in value):
        return  # The last kind is an optimizer.
    items = children(value) or {}
    tensors = {key: item for key, item in items.items() if isinstance(item, (TensorRef, FrozenRef))}
    is_model = hasattr(value, "_metadata") or (
        len(tensors) == len(items) and all(isinstance(key, str) for key in items)
    )
    if name and tensors and is_model:
        yield name, value if isinstance(value, dict) else tensors
    else:
        for key, item in items.items():
            yield from _list_models(item, f"{name}.{key}" if name else str(key))
