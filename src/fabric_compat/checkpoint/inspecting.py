"""List, describe and check the checkpoints of a run, for `fabric-compat checkpoint`."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Literal

from fabric_compat.checkpoint.locating import find_checkpoints
from fabric_compat.checkpoint.state.restore_plan import read_fields
from fabric_compat.checkpoint.store.directory import DamagedCheckpointError, Retention
from fabric_compat.checkpoint.store.reader import CheckpointReader
from fabric_compat.checkpoint.store.values import FrozenRef, TensorRef, format_dtype, read_outline
from fabric_compat.utils.tree import children, leaves
from fabric_compat.utils.types import Json


class Run:
    """The checkpoints in a folder, or the one at a path. `mode` replaces the run's own `best_mode`."""

    def __init__(self, location: str, name: str, mode: Literal["min", "max"] | None) -> None:
        try:
            self.folder, numbers = find_checkpoints(location, name)
        except FileNotFoundError as error:
            raise ValueError(f"{error}. If the run has another checkpoint_name than {name!r}, pass --name.") from None
        self.commits = {number: commit for number, commit in self.folder.commits().items() if number in numbers}
        modes = [commit.best_mode for commit in self.commits.values() if commit and commit.best_mode]
        retention = Retention(None, 0, mode or (modes[-1] if modes else "min"))
        self._best = next(iter(retention.rank_by_metric(self.commits)), None)
        self._knows_mode = bool(mode or modes)

    def choose(self, number: int | None, *, best: bool) -> int:
        """Return `number`, or that of the best checkpoint, or else that of the newest."""
        if not best:
            if number is not None and number not in self.commits:
                raise ValueError(f"There is no {self.folder.path(number)}. `checkpoint list` shows the numbers.")
            return number or max(self.commits)
        if number is not None:
            raise ValueError("Pass --best or --number, not both.")
        if self._best is None:
            raise ValueError(f"No checkpoint in {self.folder.directory} was saved with a metric, so none is best.")
        if not self._knows_mode:
            raise ValueError("These checkpoints do not say which metric is best. Pass --mode min or --mode max.")
        return self._best

    def count_bytes(self, number: int) -> int:
        return sum(rank.data_size for rank in commit.ranks) if (commit := self.commits[number]) else 0

    def describe_checkpoints(self) -> list[Json]:
        return [
            {
                "number": number,
                "path": self.folder.path(number),
                "metric": commit and _to_json_number(commit.metric),
                "processes": commit and len(commit.ranks),
                "bytes": commit and sum(rank.data_size + rank.index_size for rank in commit.ranks),
                "latest": number == max(self.commits),
                "best": self._knows_mode and number == self._best,
                "damaged": self._has_wrong_sizes(number),
            }
            for number, commit in self.commits.items()
        ]

    def _has_wrong_sizes(self, number: int) -> bool:
        try:
            commit = self.folder.read_commit(number)
            self.folder.check_sizes(number, commit, range(len(commit.ranks)))
        except DamagedCheckpointError:
            return True
        return False

    def describe_fields(self, number: int) -> list[Json]:
        """Describe each tensor and plain value of the main state, and name the side state."""
        tree = CheckpointReader(self.folder, number, self.folder.read_commit(number), 0).tree
        side = [{"place": f"side_state[{key!r}]", "value": "(for each rank)"} for key in read_fields(tree["side"])]
        return [*_describe(read_outline(tree["state"]), "state"), *side]

    def find_damage(self, number: int, on_checked: Callable[[int], object]) -> str | None:
        """Read all files of a checkpoint, and return what is wrong with them, if anything."""
        try:
            commit = self.folder.read_commit(number)
            for rank in range(len(commit.ranks)):
                with CheckpointReader(self.folder, number, commit, rank) as reader:
                    reader.verify(reader.list_own_pieces(), on_checked)
        except DamagedCheckpointError as error:
            return str(error)
        return None


def _to_json_number(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


def _describe(value: object, place: str) -> Iterator[Json]:
    if isinstance(value, (TensorRef, FrozenRef)):
        size, is_left_out = math.prod(value.shape) * value.dtype.itemsize, isinstance(value, FrozenRef)
        dtype = format_dtype(value.dtype)
        yield {"place": place, "dtype": dtype, "shape": list(value.shape), "bytes": size, "left_out": is_left_out}
    elif place == "state" or any(isinstance(leaf, (TensorRef, FrozenRef)) for leaf in leaves(value)):
        for key, item in (children(value) or {}).items():
            yield from _describe(item, f"{place}[{key!r}]")
    else:
        yield {"place": place, "value": reprlib.repr(value)}
