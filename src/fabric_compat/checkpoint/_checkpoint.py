"""`Checkpoint`, which coordinates the ranks through a save or a restore, and `load_state_dict`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Literal, SupportsFloat, TypeVar

from fabric_compat.checkpoint._background import BackgroundSave
from fabric_compat.checkpoint._paths import CheckpointInfo, safe_normpath
from fabric_compat.checkpoint.locating import PathLike, find_checkpoints, open_parent_directory
from fabric_compat.checkpoint.state.frozen_weights import leave_out_frozen_weights, note_frozen_weights
from fabric_compat.checkpoint.state.restoring import Restore, RetiredCheckpointError
from fabric_compat.checkpoint.state.snapshot import drop_tensors_of_rank_zero, take_snapshot
from fabric_compat.checkpoint.state.tree import (
    Branch,
    build_tree,
    collect_states,
    find_module_metrics,
    inspect_state,
    list_adapters,
    list_modules,
    mark_saved_streams,
    select_fields,
)
from fabric_compat.checkpoint.store.directory import (
    MARKER,
    CheckpointDirectory,
    Commit,
    DamagedCheckpointError,
    Receipt,
    Retention,
    make_token,
)
from fabric_compat.checkpoint.store.payload import Snapshot, write_payload
from fabric_compat.checkpoint.store.staging import Staging
from fabric_compat.comm.coordinator import Coordinator, make_coordinator
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.launch.preemption import Preemption
from fabric_compat.utils.devices import flush_xla
from fabric_compat.utils.loggers import continue_logs, flush_logs
from fabric_compat.utils.types import StateDict

S = TypeVar("S")
Missing = Literal["error", "keep"]
# The newest checkpoint of a folder: its number, and its token unless it is damaged.
Head = tuple[int, str | None] | None


def find_head(commits: Mapping[int, Commit | None]) -> Head:
    number = max(commits, default=None)
    return None if number is None else (number, getattr(commits[number], "token", None))


class Checkpoint:
    """Saves and restores numbered checkpoints in one folder. With a process group, call its methods on every rank.

    A checkpoint appears only when all its files are on the disk, so a kill at any moment leaves an intact one.

    Args:
        base_directory: The folder, or a URL that fsspec can open.
        side_state: Loaders and other objects that belong to each rank, by name. A restore rewinds them in place.
        max_to_keep: How many of the newest checkpoints to keep. `None` keeps all.
        checkpoint_name: The part of each checkpoint's name before its number.
        keep_best: How many checkpoints with the best `metric` to keep beside the newest.
        best_mode: Whether the lowest (`"min"`) or the highest (`"max"`) metric is best.
        preemptible: Listen for SIGTERM and SIGUSR1, for `save_if_preempted`.
        storage_options: Options for the file system of fsspec.
        skip_frozen: Store only a checksum of each frozen weight that has not changed since this object's first call.

    Raises:
        ValueError: If a count, the mode or the name is invalid.

    Example:
        >>> import tempfile
        >>> from fabric_compat.checkpoint import Checkpoint
        >>> checkpoint = Checkpoint(tempfile.mkdtemp())
        >>> state = checkpoint.restore_or_initialize({"step": 0})
        >>> path = checkpoint.save({"step": 100})
        >>> checkpoint.restore(state)
        {'step': 100}
    """

    # Objects that were pickled without this attribute get the default.
    _skips_frozen = False
    # Whether each rank writes the full state, and not only its shards.
    _gathers = False

    def __init__(
        self,
        base_directory: PathLike,
        side_state: Mapping[str, object] | None = None,
        *,
        max_to_keep: int | None = 5,
        checkpoint_name: str = "ckpt",
        keep_best: int = 0,
        best_mode: Literal["min", "max"] = "min",
        preemptible: bool = False,
        storage_options: Mapping[str, object] | None = None,
        skip_frozen: bool = False,
    ) -> None:
        if not re.fullmatch(r"[^/\\\0]+", checkpoint_name):
            raise ValueError(f"checkpoint_name={checkpoint_name!r} must be the name of a file, without a folder.")
        self.base_directory, self.max_to_keep, self.checkpoint_name = (
            safe_normpath(base_directory),
            max_to_keep,
            checkpoint_name,
        )
        self._retention = _make_retention(max_to_keep, keep_best, best_mode)
        self._options, self._skips_frozen = dict(storage_options or {}), skip_frozen
        # Users' pickles of a `Checkpoint` hold this attribute under this name.
        self._series = CheckpointDirectory(self.base_directory, checkpoint_name, self._options)
        self._side_state = dict(side_state or {})
        self._build_trees({"side": self._side_state})  # This starts tracking the loaders.
        self._preemption = Preemption() if preemptible else None
        self._current: int | None = None
        # The head at this object's last save or restore. Any other head is the work of another writer.
        self._head: Head = None
        self._staging = Staging()
        self._background: BackgroundSave | None = None
        self._join_ranks()

    @property
    def latest_checkpoint(self) -> str | None:
        """The path of the newest committed checkpoint, or `None`."""
        head = find_head(self._series.commits())
        return None if head is None else self._series.path(head[0])

    @property
    def current_checkpoint(self) -> str | None:
        """The path of the checkpoint that this object last restored or saved. The next save gets the next number."""
        return None if self._current is None else self._series.path(self._current)

    @property
    def best_checkpoint(self) -> str | None:
        """The path of the kept checkpoint with the best `metric`. Reading it waits for a background save."""
        self.wait()
        return next(map(self._series.path, self._retention.rank_by_metric(self._series.commits())), None)

    def get_latest_checkpoint_to_restore_from(self) -> str | None:
        """Return the path from which `restore` would start, or `None`."""
        return self.latest_checkpoint

    def save(self, state: object, *, metric: SupportsFloat | None = None, blocking: bool = True) -> str:
        """Save `state` and the side state under the next number.

        Args:
            state: A dict or dataclass of models, optimizers, tensors, plain values and objects with a `state_dict`.
            metric: The value by which `keep_best` ranks this checkpoint.
            blocking: If false, return as soon as the state has been copied, and write it in the background.

        Returns:
            The path of the checkpoint.

        Raises:
            FileExistsError: If the folder has checkpoints and this object has restored none.
            RuntimeError: If another writer has changed the folder.
            TypeError: If a value cannot be stored.
        """
        coordinator = self._make_coordinator("save")
        score = coordinator.run_on_all(lambda: None if metric is None else float(metric))
        return self._save(self._take_snapshot(state, coordinator), coordinator, score, blocking=blocking)

    def wait(self) -> None:
        """Wait for a save in the background, and raise its error. Saves and restores begin with this."""
        if self._background is not None:
            self._background.wait()

    def save_if_preempted(self, state: object) -> bool:
        """Save if any rank has received SIGTERM or SIGUSR1, and return whether it has. Call this on every rank at
        each step.

        Raises:
            RuntimeError: If the object was made without `preemptible=True`.
        """
        if self._preemption is None:
            raise RuntimeError("Nothing listens for signals. Create the Checkpoint with preemptible=True.")
        flush_xla()
        if is_preempted := self._preemption.has_reached_any_rank():
            self.save(state)
        return is_preempted

    def restore_or_initialize(self, state: S, *, missing: Missing = "error") -> S:
        """Restore the newest checkpoint as `restore` does. If there is none, save `state` as number 1 and return it."""
        coordinator, keeps_missing = self._make_coordinator("restore_or_initialize"), _parse_missing(missing)
        if coordinator.run_on_rank_zero(self._is_new_run):
            self._current = self._head = None
            self._save(self._take_snapshot(state, coordinator, is_start_of_run=True), coordinator, None, blocking=True)
            return state
        return self._restore({"state": state, "side": self._side_state}, None, coordinator, None, keeps_missing)  # type: ignore[return-value]

    def restore(
        self,
        state: S,
        checkpoint: PathLike | None = None,
        *,
        only: Collection[object] | None = None,
        missing: Missing = "error",
    ) -> S:
        """Restore `state`, the side state and the random generators. Nothing changes unless everything fits.

        Args:
            state: The template. Its models, optimizers and tensors are filled in place.
            checkpoint: The path of a checkpoint. The default is the newest intact one.
            only: The fields of `state` to restore. The others stay as they are, and their tensors are not read.
            missing: With `"keep"`, a field that the checkpoint lacks keeps its value, and is no error.

        Returns:
            A copy of `state` that also has the saved plain values.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
            ValueError: If the checkpoint is damaged or does not fit `state`.
        """
        states, coordinator = {"state": state, "side": self._side_state}, self._make_coordinator("restore")
        return self._restore(states, checkpoint, coordinator, only, _parse_missing(missing))  # type: ignore[return-value]

    def restore_dict(self, checkpoint: PathLike | None = None) -> StateDict:
        """Restore as `restore` does, but without a template. Each object is returned as its `state_dict`."""
        return self._restore({"side": self._side_state}, checkpoint, self._make_coordinator("restore_dict"))  # type: ignore[return-value]

    def load_state(
        self,
        state: S,
        checkpoint: PathLike | None = None,
        *,
        only: Collection[object] | None = None,
        missing: Missing = "error",
    ) -> S:
        """Restore as `restore` does, but leave the side state, the random state and `current_checkpoint` unchanged."""
        coordinator = self._make_coordinator("load_state")
        return self._restore({"state": state}, checkpoint, coordinator, only, _parse_missing(missing))  # type: ignore[return-value]

    def _join_ranks(self) -> None:
        start_heartbeat()

    def _prepare_call(self) -> None:
        self.wait()
        if self._preemption is not None:
            self._preemption.listen()

    def _make_coordinator(self, call: str) -> Coordinator:
        self._prepare_call()
        flush_xla()
        return make_coordinator(call)

    def _is_new_run(self) -> bool:
        return not self._series.commits()

    def _numbers_to_try(self, commits: Mapping[int, Commit | None]) -> Sequence[int]:
        return sorted(commits, reverse=True)

    def _numbers_to_spare(self) -> Collection[int]:
        return ()

    def _make_commit(self, token: str, receipts: Sequence[Receipt], metric: float | None) -> Commit:
        return Commit(token, tuple(receipts), metric, best_mode=None if metric is None else self._retention.mode)

    def _continue_from(self, number: int, head: Head) -> None:
        self._current, self._head = number, head

    def _build_trees(self, states: Mapping[str, object], only: Collection[object] | None = None) -> dict[str, Branch]:
        places = {"state": "state", "side": "side_state"}
        trees = {name: build_tree(state, places[name], is_side_state=name == "side") for name, state in states.items()}
        if only is not None:
            trees["state"] = select_fields(trees["state"], only)
        if "side" in trees:
            mark_saved_streams(trees)
        for adapter in list_adapters(trees):
            adapter.gathers = self._gathers
        return {**trees, "metrics": find_module_metrics(trees)}

    def _restore(
        self,
        states: Mapping[str, object],
        checkpoint: PathLike | None,
        coordinator: Coordinator,
        only: Collection[object] | None = None,
        keeps_missing: bool = False,
    ) -> object:
        trees = coordinator.run_on_all(lambda: self._build_trees(states, only))
        coordinator.run_on_all(lambda: inspect_state(trees))
        if self._skips_frozen:
            note_frozen_weights(
                {module.place: (module.target, module.before) for module in list_modules(trees)}, coordinator
            )
        folder = self._series if checkpoint is None else self._find_directory(checkpoint)
        while True:
            numbers, head = coordinator.run_on_rank_zero(lambda: self._list_candidates(checkpoint))
            try:
                number, state = Restore(trees, coordinator, keeps_missing).run_on_newest_intact(folder, numbers)
                break
            except RetiredCheckpointError:
                if checkpoint is not None:
                    raise
        if "side" in trees and folder is self._series:
            self._continue_from(number, head)
            continue_logs()
        return state

    def _list_candidates(self, checkpoint: PathLike | None) -> tuple[Sequence[int], Head]:
        commits = self._series.commits()
        numbers = self._numbers_to_try(commits) if checkpoint is None else [_parse_path(checkpoint).number]
        if not numbers:
            raise FileNotFoundError(f"No checkpoint found at {self.base_directory}")
        return numbers, find_head(commits)

    def _find_directory(self, checkpoint: PathLike) -> CheckpointDirectory:
        """Return the folder of a checkpoint. Restoring one of another run leaves this run's numbers as they are."""
        other = open_parent_directory(_parse_path(checkpoint), self._options)
        return (
            self._series
            if other.name == self.checkpoint_name and other.storage.is_same(self._series.storage)
            else other
        )

    def _save(self, own: Snapshot, coordinator: Coordinator, score: float | None, *, blocking: bool) -> str:
        blocking = blocking or not coordinator.works_in_background
        flush_logs()
        snapshot = own if blocking else coordinator.run_on_all(lambda: self._staging.copy_snapshot(own))
        number = (self._current or 0) + 1
        token = coordinator.run_on_rank_zero(self._claim)
        if blocking:
            self._write(snapshot, number, token, score, coordinator)
        else:
            path = self._series.path(number)
            self._background = BackgroundSave(lambda: self._write(snapshot, number, token, score, coordinator), path)
        return self._series.path(number)

    def _take_snapshot(self, state: object, coordinator: Coordinator, *, is_start_of_run: bool = False) -> Snapshot:
        trees = coordinator.run_on_all(lambda: self._build_trees({"state": state, "side": self._side_state}))
        states = coordinator.run_on_all(lambda: collect_states(trees))
        if self._skips_frozen:
            models = {module.place: (module.target, states[module.place]) for module in list_modules(trees)}
            leave_out_frozen_weights(models, coordinator, is_start_of_run=is_start_of_run)
        return drop_tensors_of_rank_zero(coordinator.run_on_all(lambda: take_snapshot(trees, states)), coordinator)

    def _claim(self) -> str:
        is_empty = not self._check_no_other_writer() and self._current is None
        # A first save that was killed leaves only number 1.
        if is_empty and (last := max(self._series.list_unmarked(), default=1)) > 1:
            raise FileExistsError(
                f"{self._series.path(last)} has data but no {MARKER}, and nor has any other checkpoint there. A new "
                "run would delete that data. Bring those files back, or choose another folder."
            )
        return make_token()

    def _check_no_other_writer(self) -> dict[int, Commit | None]:
        commits = self._series.recall_commits()
        if (head := find_head(commits)) is None or head == self._head:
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

    def _write(
        self, snapshot: Snapshot, number: int, token: str, metric: float | None, coordinator: Coordinator
    ) -> None:
        def commit(receipts: list[Receipt]) -> None:
            self._commit(number, self._make_commit(token, receipts, metric))

        def write() -> Receipt:
            try:
                return write_payload(self._series, number, token, coordinator.rank, snapshot)
            except FileNotFoundError:  # A writer that has committed first deletes the files of other saves.
                self._check_no_other_writer()
                raise

        try:
            coordinator.gather_then(write, commit)
        except Exception:
            if coordinator.rank == 0:
                self._discard_failed_save(number, token)
            raise
        self._current, self._head = number, (number, token)
        if coordinator.rank == 0:
            self._delete_expired()

    def _commit(self, number: int, commit: Commit) -> None:
        try:
            self._series.check_sizes(number, commit, range(len(commit.ranks)))
        except DamagedCheckpointError as error:
            self._check_no_other_writer()
            raise RuntimeError(
                f"Rank 0 does not see what every rank has written ({error}). Use a folder that all machines share, "
                "or MultihostCheckpoint."
            ) from None
        commits = self._check_no_other_writer()
        try:
            self._series.commit(number, commit, commits)
        except (FileExistsError, FileNotFoundError):
            self._check_no_other_writer()
            raise
        except OSError:
            with suppress(OSError):  # This writer may have retired later numbers by now.
                self._head = find_head(self._series.commits())
            raise

    def _discard_failed_save(self, number: int, token: str) -> None:
        """Give back the space that a failed save took."""
        with suppress(OSError):
            if getattr(self._series.commits().get(number), "token", None) != token:
                self._series.discard(number, token)

    def _delete_expired(self) -> None:
        try:
            self._series.rotate(self._retention, self._numbers_to_spare)
        except OSError as error:  # The new checkpoint is safe, and the next save tries again.
            warn_user(f"Cannot delete old checkpoints in {self.base_directory}: {error}", RuntimeWarning)


def _make_retention(max_to_keep: int | None, keep_best: int, mode: object) -> Retention:
    if max_to_keep is not None and (not isinstance(max_to_keep, int) or max_to_keep < 1):
        raise ValueError(f"max_to_keep={max_to_keep!r} must be 1 or more, or None to keep all.")
    if not isinstance(keep_best, int) or keep_best < 0:
        raise ValueError(f"keep_best={keep_best!r} must be a count of checkpoints.")
    if mode not in ("min", "max"):
        raise ValueError(f'best_mode={mode!r} must be "min" or "max".')
    return Retention(max_to_keep, keep_best, mode)


def _parse_missing(missing: object) -> bool:
    if missing not in ("error", "keep"):
        raise ValueError(f'missing={missing!r} must be "error" or "keep".')
    return missing == "keep"


def _parse_path(checkpoint: PathLike) -> CheckpointInfo:
    try:
        return CheckpointInfo.from_path(safe_normpath(checkpoint))
    except ValueError:
        raise FileNotFoundError(f"Checkpoint {os.fspath(checkpoint)} does not exist") from None


def load_state_dict(
    base_directory: PathLike, *, checkpoint_name: str = "ckpt", storage_options: Mapping[str, object] | None = None
) -> StateDict:
    """Read the main state of a checkpoint as plain values, in one process.

    Args:
        base_directory: A folder, whose newest intact checkpoint is read, or the path of one checkpoint.
        checkpoint_name: The name that was given to `Checkpoint`.
        storage_options: Options for the file system of fsspec.

    Raises:
        FileNotFoundError: If there is no checkpoint.
    """
    while True:
        folder, numbers = find_checkpoints(base_directory, checkpoint_name, storage_options or {})
        with suppress(RetiredCheckpointError):
            return Restore({}, Coordinator()).run_on_newest_intact(folder, numbers)[1]  # type: ignore[return-value]
