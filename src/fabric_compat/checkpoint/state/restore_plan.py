"""Restore in two steps: first read and check everything, and only then change anything."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fabric_compat.checkpoint.store.reader import CheckpointReader, SavedPiece
from fabric_compat.checkpoint.store.values import FrozenRef, TensorRef, decode, read_outline
from fabric_compat.strategies.shards import Shard, UnreadTensor
from fabric_compat.utils.devices import find_named_device
from fabric_compat.utils.types import StateDict

Change = Callable[[], object]


class RestorePlan:
    """Reads and checks one checkpoint, and collects the changes that restoring it will make.

    Args:
        reader: The checkpoint, which stays open until `finish` has returned.
        data_shards: How many ways the data was split at the save, and is split now.
        may_use_gpu: Whether tensors may return to a GPU.
        keeps_missing: Whether a field that was not saved keeps its value, instead of being an error.
    """

    def __init__(
        self, reader: CheckpointReader, data_shards: tuple[int, int], *, may_use_gpu: bool, keeps_missing: bool
    ) -> None:
        self._reader, self._may_use_gpu, self.keeps_missing = reader, may_use_gpu, keeps_missing
        self.saved_shards, self.shards = data_shards
        self.has_same_ranks = self.saved_shards == self.shards
        self._unchecked: list[SavedPiece] = []
        self._reversible: list[tuple[Change, Change]] = []
        self._undo_steps: list[Change] = []
        self._changes: deque[Change] = deque()
        # What cannot be restored.
        self.reports: list[str] = []
        # The weights that the checkpoint has left out, by their place, each with the live one.
        self.frozen: dict[str, tuple[FrozenRef, Tensor | Shard]] = {}
        # On another number of processes, the counts that this rank takes over, by the place of their metric.
        self.inherited_counts: dict[str, list[StateDict]] = {}
        # The memory that is already due to be overwritten.
        self.claimed: set[object] = set()

    def read_full(self, data: object, templates: Mapping[str, object] = {}) -> Any:
        """Return the saved value with its tensors. A tensor with an entry in `templates` is sharded like that entry."""
        return decode(data, lambda stored: self._reader.read(stored, templates.get(stored.key)))

    def read_later(self, stored: TensorRef, like: Tensor | Shard) -> UnreadTensor:
        """Have `verify` check the part of a tensor that `like` holds, so that a change can read it in place."""
        self._unchecked += self._reader.find_pieces(stored, like)
        return UnreadTensor(stored.shape, stored.dtype, partial(self._reader.read_into, stored))

    def add_overwrite(self, stored: TensorRef, target: Tensor | Shard) -> None:
        """Plan to read a tensor into `target`."""
        self.add_change(partial(self.read_later(stored, target).read_into, target))

    def verify(self) -> None:
        self._reader.verify(self._unchecked)

    def read_onto_devices(self, data: object, live_devices: Mapping[str, torch.device] = {}) -> Any:
        """Return the saved value with each tensor on the kind of device that it was saved from, as `torch.load` does.

        If this job has no such device, or the tensor was on the CPU, it goes to its entry in `live_devices`.
        """

        def read(stored: TensorRef) -> object:
            value, name = self._reader.read(stored), stored.device
            saved = (
                None if name is None or (name.startswith("cuda") and not self._may_use_gpu) else find_named_device(name)
            )
            device = saved or live_devices.get(stored.key)
            return value.to(device) if device is not None and isinstance(value, Tensor) else value

        return decode(data, read)

    def report(self, what: str) -> None:
        self.reports.append(what)

    def add_reversible(self, change: Change, undo: Change) -> None:
        self._reversible.append((change, undo))

    def add_change(self, change: Change) -> None:
        self._changes.append(change)

    def run_reversible(self) -> None:
        for change, undo in self._reversible:
            self._undo_steps.append(undo)
            change()

    def undo_reversible(self) -> None:
        for undo in reversed(self._undo_steps):
            undo()

    def finish(self) -> None:
        while self._changes:  # Popping a change frees its tensors.
            self._changes.popleft()()


def read_fields(data: object) -> Any:
    """Return one level of a saved container, with the deeper levels still encoded."""
    if isinstance(data, list):
        return dict(enumerate(data))
    if not isinstance(data, dict) or data["type"] not in ("dict", "ordered", "counter", "tuple"):
        return None
    pairs = enumerate(data["value"]) if data["type"] == "tuple" else data["value"]
    return {read_outline(key): value for key, value in pairs}


def check_fields(saved: object, expected: Collection[object], place: str, *, keeps_missing: bool = False) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{place} has fields, but something without any was saved under that name.")
    if unknown := [key for key in saved if key not in expected]:
        raise ValueError(f"Unknown field {_format_keys(unknown)}: it was saved, but {place} lacks it.")
    if not keeps_missing and (missing := [key for key in expected if key not in saved]):
        raise ValueError(
            f"Missing field {_format_keys(missing)}: {place} has it, but it was not saved. "
            'If the program has gained it since, pass missing="keep".'
        )


def _format_keys(keys: Sequence[object]) -> str:
    return ", ".join(map(repr, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def check_shape(saved: object, shape: Sequence[int], place: str) -> None:
    if not isinstance(saved, (TensorRef, FrozenRef)) or saved.shape != tuple(shape):
        was = f"with {saved.shape}" if isinstance(saved, (TensorRef, FrozenRef)) else f"as a {type(saved).__name__}"
        raise ValueError(f"{place} has the shape {tuple(shape)}, but was saved {was}.")
