"""Restore one checkpoint on all ranks, or on none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from fabric_compat.checkpoint.state.filling import fill_state
from fabric_compat.checkpoint.state.freezing import plan_freezing
from fabric_compat.checkpoint.state.frozen_weights import check_frozen_weights
from fabric_compat.checkpoint.state.metrics import MetricAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, read_fields
from fabric_compat.checkpoint.state.tree import Branch, Node, list_adapters, list_modules, list_reserved_memory
from fabric_compat.checkpoint.store.directory import CheckpointDirectory, DamagedCheckpointError
from fabric_compat.checkpoint.store.reader import CheckpointReader
from fabric_compat.checkpoint.store.values import decode
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.utils import rng
from fabric_compat.utils.devices import flush_xla, list_used_gpus
from fabric_compat.utils.types import Json

_NOTHING = Branch({}, "", {})


class RetiredCheckpointError(FileNotFoundError):
    """The job that writes the folder has deleted a checkpoint since it was listed."""


@dataclass(frozen=True)
class Restore:
    """One call that restores. Without a "state" in `trees`, it returns plain values. Side state is rewound in place."""

    trees: Mapping[str, Branch]
    coordinator: Coordinator
    keeps_missing: bool = False

    def run_on_newest_intact(self, folder: CheckpointDirectory, numbers: Sequence[int]) -> tuple[int, object]:
        """Restore the first of `numbers` that is not damaged, and return its number and the main state."""
        for number in numbers[:-1]:
            try:
                return number, self._run(folder, number)
            except DamagedCheckpointError as error:
                if self.coordinator.rank == 0:
                    warn_user(f"{error}. Falling back to the one before.", RuntimeWarning)
        return numbers[-1], self._run(folder, numbers[-1])

    def _run(self, folder: CheckpointDirectory, number: int) -> object:
        coordinator = self.coordinator
        with ExitStack() as files:
            plan, state = coordinator.run_on_all(lambda: self._plan_unless_retired(folder, number, files))
            check_frozen_weights(plan.frozen, coordinator)
            try:
                coordinator.run_on_all(plan.run_reversible)
            except Exception:
                plan.undo_reversible()
                raise
            if plan.reports and coordinator.rank == 0:
                message = f"Resuming from {folder.path(number)} is not exact. Not restored: {'; '.join(plan.reports)}."
                warn_user(message, RuntimeWarning)
            coordinator.run_on_all(plan.finish)
        flush_xla()
        return state

    def _plan_unless_retired(
        self, folder: CheckpointDirectory, number: int, files: ExitStack
    ) -> tuple[RestorePlan, object]:
        try:
            return self._plan(folder, number, files)
        except (FileNotFoundError, DamagedCheckpointError):
            if number in folder.commits():
                raise
            raise RetiredCheckpointError(f"Checkpoint {folder.path(number)} does not exist") from None

    def _plan(self, folder: CheckpointDirectory, number: int, files: ExitStack) -> tuple[RestorePlan, object]:
        trees, rank, commit = self.trees, self.coordinator.rank, folder.read_commit(number)
        first = rank if rank < len(commit.ranks) else 0
        reader = files.enter_context(CheckpointReader(folder, number, commit, first))
        # The data shard of each rank, to which its own state belongs. One host of a `MultihostCheckpoint` is alone.
        saved = (len(commit.ranks) > 1 and reader.tree.get("data_shards")) or list(range(len(commit.ranks)))
        now = (self.coordinator.size > 1 and get_data_shards()) or list(range(self.coordinator.size))
        source = rank if saved == now else saved.index(now[rank]) if max(saved) == max(now) else 0
        reader = reader if source == first else reader.open_rank(source)
        # A job whose models are on the CPU gets no tensor on a GPU, even if the machine has one.
        may_use_gpu = bool(list_used_gpus()) or not list_modules(trees)
        counts = (max(saved) + 1, max(now) + 1)
        plan = RestorePlan(reader, counts, may_use_gpu=may_use_gpu, keeps_missing=self.keeps_missing)
        plan.claimed = list_reserved_memory(trees)
        if not plan.has_same_ranks:
            self._read_inherited_counts(plan, reader, [saved.index(old) for old in range(now[rank], *counts)])
        data = reader.tree["state"]
        state = fill_state(trees["state"], data, plan) if "state" in trees else plan.read_full(data)
        counted = read_fields(reader.tree["metrics"])
        for place in counted.keys() & trees.get("metrics", _NOTHING).children.keys():
            fill_state(trees["metrics"].children[place], counted[place], plan)
        if "side" in trees:
            is_mesh = any(len(set(shards)) < len(shards) for shards in (saved, now))
            self._plan_rewinding(plan, reader.tree, "data shard(s)" if is_mesh else "process(es)")
        plan.verify()
        return plan, state

    def _read_inherited_counts(self, plan: RestorePlan, reader: CheckpointReader, ranks: Sequence[int]) -> None:
        places = (adapter.place for adapter in list_adapters(self.trees) if isinstance(adapter, MetricAdapter))
        plan.inherited_counts = {place: [] for place in places}
        for rank in ranks if plan.inherited_counts else ():
            with reader.open_rank(rank) as other:
                for name, tree in self.trees.items():
                    for place, data in _find_metrics(tree, other.tree[name]):
                        plan.inherited_counts[place].append(decode(data, other.read))

    def _plan_rewinding(self, plan: RestorePlan, saved: Json, unit: str) -> None:
        """Plan what only a run that resumes needs. The program may leave out side state that was saved."""
        side = self.trees["side"]
        fill_state(replace(side, is_partial=True), saved["side"], plan, is_side_state=True)
        for module in list_modules(self.trees):
            if (freezing := saved.get("freezing", {}).get(module.place)) is not None:
                plan_freezing(module.target, module.place, freezing, plan)
        if plan.has_same_ranks:
            generators = plan.read_full(saved["random"])
            plan.add_change(lambda: rng.set_process_states(generators))
        elif "state" in self.trees or side.children:
            plan.report(f"the random state, since it was saved on {plan.saved_shards} {unit}, not {plan.shards}")


def _find_metrics(node: Node, data: object) -> Iterator[tuple[str, object]]:
    """Yield the place and the saved data of each metric in a tree."""
    if isinstance(node, MetricAdapter):
        yield node.place, data
    elif isinstance(node, Branch):
        for key, field in (read_fields(data) or {}).items():
            if key in node.children:
                yield from _find_metrics(node.children[key], field)
