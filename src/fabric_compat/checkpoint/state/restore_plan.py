"""Restore in two steps: first read and check everything, and only then change anything."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fabric_compat.checkpoint.store.payload import Payload
from fabric_compat.checkpoint.store.values import TensorRef, decode

Change = Callable[[], object]


class RestorePlan:
    """Reads one checkpoint and collects the changes that restoring it will make."""

    def __init__(self, payload: Payload, *, has_same_ranks: bool) -> None:
        self._payload, self.has_same_ranks = payload, has_same_ranks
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
