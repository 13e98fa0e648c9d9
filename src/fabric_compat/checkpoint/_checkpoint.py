"""`Checkpoint`."""

from __future__ import annotations

import os
import posixpath
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, SupportsFloat, TypeVar

from fabric_compat.checkpoint._background import Background
from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath
from fabric_compat.checkpoint.state.restoring import restored
from fabric_compat.checkpoint.state.snapshot import Branch, look_at, metrics_inside, snapshot_of, tree_of
from fabric_compat.checkpoint.store.directory import (
    CheckpointDirectory,
    Commit,
    DamagedCheckpointError,
    Receipt,
    Retention,
    new_token,
)
from fabric_compat.checkpoint.store.payload import Snapshot, Staging, write_payload
from fabric_compat.comm.coordinator import Coordinator, make_coordinator
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.launch.preemption import Preemption

S = TypeVar("S")
PathLike = str | os.PathLike[str]
# The newest checkpoint of a folder: its number, and its token unless it is damaged.
Head = tuple[int, str | None] | None


def head_of(commits: Mapping[int, Commit | None]) -> Head:
    number = max(commits, default=None)
    return None if number is None else (number, getattr(commits[number], "token", None))


class Checkpoint:
    """Numbered checkpoints in `base_directory`. With a process group, every rank calls `save` and the restores.

    `side_state` names loaders and other objects that belong to each rank and are rewound in place. The newest
    `max_to_keep` are kept (`None` keeps all), and beside them the `keep_best` with the best `metric`.
    """

    def __init__(
        self,
        base_directory: PathLike,
        side_state: Mapping[str, Any] | None = None,
        *,
        max_to_keep: int | None = 5,
        checkpoint_name: str = "ckpt",
        keep_best: int = 0,
        best_mode: Literal["min", "max"] = "min",
        preemptible: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not re.fullmatch(r"[^/\\\0]+", checkpoint_name):
            raise ValueError(f"checkpoint_name={checkpoint_name!r} must be the name of a file, without a folder.")
        self.base_directory, self.max_to_keep, self.checkpoint_name = (
            safe_normpath(base_directory),
            max_to_keep,
            checkpoint_name,
        )
        self._retention = _retention(max_to_keep, keep_best, best_mode)
        self._options = dict(storage_options or {})
        self._series = CheckpointDirectory(self.base_directory, checkpoint_name, self._options)
        self._side_state = dict(side_state or {})
        tree_of(self._side_state, "side_state", is_side=True)  # From here on, the loaders are followed.
        self._preemption = Preemption() if preemptible else None
        self._current: int | None = None
        # As it was at this object's last save or restore. Any other is the work of another writer.
        self._head: Head = None
        self._staging = Staging()
        self._background: Background | None = None
        self._join_ranks()

    @property
    def latest_checkpoint(self) -> str | None:
        """The newest one that is committed."""
        head = head_of(self._series.commits())
        return None if head is None else self._series.path(head[0])

    @property
    def current_checkpoint(self) -> str | None:
        """The one that this object last restored or committed. The next save follows it."""
        return None if self._current is None else self._series.path(self._current)

    @property
    def best_checkpoint(self) -> str | None:
        """The one with the best `metric`, of those that are kept. It waits for a save in the background."""
        self.wait()
        return next(map(self._series.path, self._retention.ranked(self._series.commits())), None)

    def get_latest_checkpoint_to_restore_from(self) -> str | None:
        return self.latest_checkpoint

    def save(self, state: Any, *, metric: SupportsFloat | None = None, blocking: bool = True) -> str:
        """Save the next number and return its path. With `blocking=False`, return once the state has been copied."""
        team = self._team("save")
        return self._save(state, team, metric, blocking=blocking)

    def wait(self) -> None:
        """Wait for a save in the background, and raise its error. Saves and restores begin with this."""
        if self._background is not None:
            self._background.wait()

    def save_if_preempted(self, state: Any) -> bool:
        """Call this on every rank at each step. Once any has had TERM or USR1, all save and get `True`."""
        if self._preemption is None:
            raise RuntimeError("Nothing listens for signals. Create the Checkpoint with preemptible=True.")
        if is_preempted := self._preemption.has_reached_any_rank():
            self.save(state)
        return is_preempted

    def restore_or_initialize(self, state: S) -> S:
        """Restore the newest checkpoint. If there is none, save `state` as number 1 and return it."""
        team = self._team("restore_or_initialize")
        if team.run_on_rank_zero(self._is_new_run):
            self._current = self._head = None
            self._save(state, team, None, blocking=True)
            return state
        return self._restore({"state": state}, None, team)  # type: ignore[no-any-return]

    def restore(self, state: S, checkpoint: PathLike | None = None) -> S:
        """Return a copy of `state`, filled from the newest checkpoint or the given one."""
        return self._restore({"state": state}, checkpoint, self._team("restore"))  # type: ignore[no-any-return]

    def restore_dict(self, checkpoint: PathLike | None = None) -> dict[str, Any]:
        """As `restore`, but without a template: each object comes back as its `state_dict`."""
        return self._restore({}, checkpoint, self._team("restore_dict"))  # type: ignore[no-any-return]

    def load_state(self, state: S, checkpoint: PathLike | None = None) -> S:
        """As `restore`, but leave the side state, the random state and `current_checkpoint` as they are."""
        return self._restore({"state": state}, checkpoint, self._team("load_state"), moves=False)  # type: ignore[no-any-return]

    def _join_ranks(self) -> None:
        start_heartbeat()

    def _team(self, call: str) -> Coordinator:
        self.wait()
        return make_coordinator(call)

    def _is_new_run(self) -> bool:
        return not self._series.commits()

    def _numbers_to_try(self, commits: Mapping[int, Commit | None]) -> Sequence[int]:
        return sorted(commits, reverse=True)

    def _numbers_to_spare(self) -> Collection[int]:
        return ()

    def _commit_for(self, token: str, receipts: Sequence[Receipt], metric: float | None) -> Commit:
        return Commit(token, tuple(receipts), metric)

    def _continue_from(self, number: int, head: Head) -> None:
        self._current, self._head = number, head

    def _trees(self, states: Mapping[str, Any]) -> dict[str, Branch]:
        places = {"state": "state", "side": "side_state"}
        trees = {name: tree_of(state, places[name], is_side=name == "side") for name, state in states.items()}
        return {**trees, "metrics": metrics_inside(trees)}

    def _restore(
        self, states: dict[str, Any], checkpoint: PathLike | None, team: Coordinator, *, moves: bool = True
    ) -> Any:
        trees = team.run_on_all(lambda: self._trees({**states, "side": self._side_state} if moves else states))
        team.run_on_all(lambda: look_at(trees))
        series, numbers, head = self._series, *team.run_on_rank_zero(lambda: self._survey(checkpoint))
        if checkpoint is not None:
            series = self._series_of(checkpoint)
        number, state = _newest_that_is_whole(series, numbers, trees, team)
        if moves and series is self._series:
            self._continue_from(number, head)
        return state

    def _survey(self, checkpoint: PathLike | None) -> tuple[Sequence[int], Head]:
        commits = self._series.commits()
        numbers = self._numbers_to_try(commits) if checkpoint is None else [_info(checkpoint).number]
        if not numbers:
            raise FileNotFoundError(f"No checkpoint found at {self.base_directory}")
        return numbers, head_of(commits)

    def _series_of(self, checkpoint: PathLike) -> CheckpointDirectory:
        """A checkpoint of another run can be restored too, and this run's numbers then stay as they are."""
        other = _series_holding(_info(checkpoint), self._options)
        return (
            self._series
            if other.name == self.checkpoint_name and other.storage.is_same(self._series.storage)
            else other
        )

    def _save(self, state: Any, team: Coordinator, metric: SupportsFloat | None, *, blocking: bool) -> str:
        trees = team.run_on_all(lambda: self._trees({"state": state, "side": self._side_state}))
        whole, score = team.run_on_all(lambda: (snapshot_of(trees), None if metric is None else float(metric)))
        own = _not_on_rank_0(whole, team)
        snapshot = own if blocking else team.run_on_all(lambda: self._staging.frozen(own))
        number = (self._current or 0) + 1
        token = team.run_on_rank_zero(self._claim)
        if blocking:
            self._write(snapshot, number, token, score, team)
        else:
            path = self._series.path(number)
            self._background = Background(lambda: self._write(snapshot, number, token, score, team), path)
        return self._series.path(number)

    def _claim(self) -> str:
        self._commits_if_unchanged()
        return new_token()

    def _commits_if_unchanged(self) -> dict[int, Commit | None]:
        commits = self._series.commits()
        if (head := head_of(commits)) is None or head == self._head:
            return commits
        if self._current is None:
            raise FileExistsError(
                f"{self._series.path(head[0])} exists, and this Checkpoint has not restored it. Call "
                "`restore_or_initialize` first to continue that run, or choose another folder."
            )
        raise RuntimeError(
            f"Another writer has changed {self.base_directory}: its newest checkpoint is now number {head[0]}. "
            "Give each job a folder of its own, or restore again to continue from there."
        )

    def _write(self, snapshot: Snapshot, number: int, token: str, metric: float | None, team: Coordinator) -> None:
        def commit(receipts: list[Receipt]) -> None:
            self._commit(number, self._commit_for(token, receipts, metric))

        try:
            team.gather_then(lambda: write_payload(self._series, number, token, team.rank, snapshot), commit)
        except Exception:
            if team.rank == 0:
                self._recover(number, token)
            raise
        self._current, self._head = number, (number, token)
        if team.rank == 0:
            self._rotate()

    def _commit(self, number: int, commit: Commit) -> None:
        try:
            self._series.check_sizes(number, commit, range(len(commit.ranks)))
        except DamagedCheckpointError as error:
            self._commits_if_unchanged()
            raise RuntimeError(
                f"Rank 0 does not see what every rank has written ({error}). Use a folder that all machines share, "
                "or MultihostCheckpoint."
            ) from None
        commits = self._commits_if_unchanged()
        try:
            self._series.commit(number, commit, commits)
        except FileExistsError:
            self._commits_if_unchanged()
            raise
        except OSError:
            with suppress(OSError):  # Later numbers may be gone by now, and that was no other writer.
                self._head = head_of(self._series.commits())
            raise

    def _recover(self, number: int, token: str) -> None:
        """Give back the space that a failed save took."""
        with suppress(OSError):
            if getattr(self._series.commits().get(number), "token", None) != token:
                self._series.discard(number, token)

    def _rotate(self) -> None:
        try:
            commits, spared = self._series.commits(), self._numbers_to_spare()
            for number in self._retention.expired(commits):
                if number not in spared:
                    self._series.retire(number)
                    del commits[number]
            self._series.sweep(commits)
        except OSError as error:  # The new checkpoint is safe, and the next save tries again.
            warnings.warn(
                f"Cannot delete old checkpoints in {self.base_directory}: {error}", RuntimeWarning, stacklevel=5
            )


def _not_on_rank_0(snapshot: Snapshot, team: Coordinator) -> Snapshot:
    if team.size == 1:
        return snapshot
    own = team.run_on_all(snapshot.signatures)
    first = team.run_on_rank_zero(lambda: own)
    return snapshot.without({key for key, value in own.items() if team.rank and first.get(key) == value})


def _retention(max_to_keep: int | None, keep_best: int, mode: Any) -> Retention:
    if max_to_keep is not None and (not isinstance(max_to_keep, int) or max_to_keep < 1):
        raise ValueError(f"max_to_keep={max_to_keep!r} must be 1 or more, or None to keep all.")
    if not isinstance(keep_best, int) or keep_best < 0:
        raise ValueError(f"keep_best={keep_best!r} must be a count of checkpoints.")
    if mode not in ("min", "max"):
        raise ValueError(f'best_mode={mode!r} must be "min" or "max".')
    return Retention(max_to_keep, keep_best, mode)


def _info(checkpoint: PathLike) -> CheckpointInfo:
    try:
        return CheckpointInfo.from_path(safe_normpath(checkpoint))
    except ValueError:
        raise FileNotFoundError(f"Checkpoint {os.fspath(checkpoint)} does not exist") from None


def _series_holding(info: CheckpointInfo, options: Mapping[str, Any]) -> CheckpointDirectory:
    directory, name = posixpath.split(info.prefix)
    return CheckpointDirectory(directory or ".", name, options)


def _newest_that_is_whole(
    series: CheckpointDirectory, numbers: Sequence[int], trees: Mapping[str, Branch], team: Coordinator
) -> tuple[int, Any]:
    for number in numbers[:-1]:
        try:
            return number, restored(series, number, trees, team)
        except DamagedCheckpointError as error:
            if team.rank == 0:
                warnings.warn(f"{error}. Falling back to the one before.", RuntimeWarning, stacklevel=4)
    return numbers[-1], restored(series, numbers[-1], trees, team)


def load_state_dict(
    base_directory: PathLike, *, checkpoint_name: str = "ckpt", storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The main state of a folder's newest checkpoint, or of one given by its path. It needs no other rank."""
    path, options = safe_normpath(base_directory), storage_options or {}
    series = CheckpointDirectory(path, checkpoint_name, options)
    numbers = sorted(series.commits(), reverse=True)
    if not numbers and series.is_checkpoint_itself():
        info = CheckpointInfo.from_path(path)
        series, numbers = _series_holding(info, options), [info.number]
    if not numbers:
        raise FileNotFoundError(f"No checkpoint found at {path}")
    return _newest_that_is_whole(series, numbers, {}, Coordinator())[1]  # type: ignore[no-any-return]
