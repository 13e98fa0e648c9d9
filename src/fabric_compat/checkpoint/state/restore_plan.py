"""A restore in two steps: everything is read and checked, and only then is anything changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fabric_compat.checkpoint.store.payload import Payload
from fabric_compat.checkpoint.store.values import Stored, decoded

Change = Callable[[], object]


class Reading:
    def __init__(self, payload: Payload, *, has_same_ranks: bool) -> None:
        self._payload, self.has_same_ranks = payload, has_same_ranks
        self._trials: list[tuple[Change, Change]] = []
        self._undoings: list[Change] = []
        self._changes: list[Change] = []
        # What cannot be restored.
        self.reports: list[str] = []

    def outline(self, data: Any) -> Any:
        """The value, with a `Stored` for each tensor."""
        return decoded(data, lambda stored: stored)

    def whole(self, data: Any, likes: Mapping[str, Any] = {}) -> Any:
        return decoded(data, lambda stored: self._payload.value(stored, likes.get(stored.key)))

    def report(self, what: str) -> None:
        self.reports.append(what)

    def try_first(self, change: Change, undo: Change) -> None:
        self._trials.append((change, undo))

    def then(self, change: Change) -> None:
        self._changes.append(change)

    def run_trials(self) -> None:
        for change, undo in self._trials:
            self._undoings.append(undo)
            change()

    def undo_trials(self) -> None:
        for undo in reversed(self._undoings):
            undo()

    def finish(self) -> None:
        while self._changes:  # Each lets go of its tensors.
            self._changes.pop(0)()


def check_fields(saved: object, expected: Collection[Any], place: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{place} has fields, but something without any was saved under that name.")
    if unknown := [key for key in saved if key not in expected]:
        raise ValueError(f"Unknown field {_listed(unknown)}: it was saved, but {place} lacks it.")
    if missing := [key for key in expected if key not in saved]:
        raise ValueError(f"Missing field {_listed(missing)}: {place} has it, but it was not saved.")


def _listed(keys: Sequence[Any]) -> str:
    return ", ".join(map(repr, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def check_shape(saved: object, shape: Sequence[int], place: str) -> None:
    if not isinstance(saved, Stored) or saved.shape != tuple(shape):
        was = f"with {saved.shape}" if isinstance(saved, Stored) else f"as a {type(saved).__name__}"
        raise ValueError(f"{place} has the shape {tuple(shape)}, but was saved {was}.")
