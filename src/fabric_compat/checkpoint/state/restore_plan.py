"""Restore in two steps: first read and check everything, and only then change anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fabric_compat.checkpoint.store.payload import Payload
from fabric_compat.checkpoint.store.values import TensorRef, decode
from fabric_compat.utils.devices import find_named_device

Change = Callable[[], object]


class RestorePlan:
    """Reads one checkpoint and collects the changes that restoring it will make."""

    def __init__(self, payload: Payload, *, has_same_ranks: bool, may_use_gpu: bool) -> None:
        self._payload, self.has_same_ranks, self._may_use_gpu = payload, has_same_ranks, may_use_gpu
        self._reversible: list[tuple[Change, Change]] = []
        self._undo_steps: list[Change] = []
        self._changes: list[Change] = []
        # What cannot be restored.
        self.reports: list[str] = []

    def read_outline(self, data: object) -> Any:
        """Return the saved value with a `TensorRef` in place of each tensor, so that no tensor is read."""
        return decode(data, lambda stored: stored)

    def read_full(self, data: object, templates: Mapping[str, object] = {}) -> Any:
        """Return the saved value with its tensors. A tensor with an entry in `templates` is sharded like that entry."""
        return decode(data, lambda stored: self._payload.value(stored, templates.get(stored.key)))

    def read_onto_devices(self, data: object, live_devices: Mapping[str, torch.device] = {}) -> Any:
        """Return the saved value with each tensor on the kind of device that it was saved from, as `torch.load` does.

        If this job has no such device, or the tensor was on the CPU, it goes to its entry in `live_devices`.
        """

        def read(stored: TensorRef) -> object:
            value, name = self._payload.value(stored), stored.device
            saved = (
                None if name is None or (name.startswith("cuda") and not self._may_use_gpu) else find_named_device(name)
            )
            device = saved or live_devices.get(stored.key)
            return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value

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
            self._changes.pop(0)()


def read_fields(data: object, plan: RestorePlan) -> Any:
    """Return one level of a saved container, with the deeper levels still encoded."""
    if isinstance(data, list):
        return dict(enumerate(data))
    if not isinstance(data, dict) or data["type"] not in ("dict", "ordered", "counter", "tuple"):
        return None
    pairs = enumerate(data["value"]) if data["type"] == "tuple" else data["value"]
    return {plan.read_outline(key): value for key, value in pairs}


def check_fields(saved: object, expected: Collection[object], place: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{place} has fields, but something without any was saved under that name.")
    if unknown := [key for key in saved if key not in expected]:
        raise ValueError(f"Unknown field {_format_keys(unknown)}: it was saved, but {place} lacks it.")
    if missing := [key for key in expected if key not in saved]:
        raise ValueError(f"Missing field {_format_keys(missing)}: {place} has it, but it was not saved.")


def _format_keys(keys: Sequence[object]) -> str:
    return ", ".join(map(repr, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def check_shape(saved: object, shape: Sequence[int], place: str) -> None:
    if not isinstance(saved, TensorRef) or saved.shape != tuple(shape):
        was = f"with {saved.shape}" if isinstance(saved, TensorRef) else f"as a {type(saved).__name__}"
        raise ValueError(f"{place} has the shape {tuple(shape)}, but was saved {was}.")
