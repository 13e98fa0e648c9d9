"""Run the steps of one save or restore on all ranks, so that an error on one rank is raised on all.

The ranks communicate through the store, because a background save must not use collectives beside training.
TPU cores have no store, and use torch-xla's collectives.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from fabric_compat.comm.abort import ORIGIN_ATTRIBUTE
from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.comm.exchange import exchange
from fabric_compat.comm.peers import Peers, find_all_ranks
from fabric_compat.comm.store import open_store
from fabric_compat.comm.waiting import name_ranks, read_timeout, wait_until
from fabric_compat.config.settings import COLLECTIVE_TIMEOUT_VARIABLE

T = TypeVar("T")
R = TypeVar("R")
# The shortest wait within a checkpoint, whatever the strategy's timeout, because the other ranks may be writing.
CHECKPOINT_TIMEOUT_SECONDS = 3600.0
_CALL_NUMBERS: WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = WeakKeyDictionary()


class Coordinator:
    """The coordinator of a single process. `make_coordinator` returns a subclass if the job has several ranks."""

    rank, size = 0, 1
    # Whether its methods may be called from another thread than the one that trains.
    works_in_background = True

    def gather_then(self, on_every_rank: Callable[[], T], on_rank_zero: Callable[[list[T]], R]) -> R:
        """Call the first function on every rank, then the second on rank 0 with their results.

        Every rank gets the result of the second function. If a call fails, every rank raises instead: its own error,
        or else that of the lowest rank that failed.
        """
        return on_rank_zero([on_every_rank()])

    def run_on_rank_zero(self, function: Callable[[], R]) -> R:
        """Call `function` on rank 0, and give every rank its result or its error."""
        return self.gather_then(lambda: None, lambda _: function())

    def run_on_all(self, function: Callable[[], T]) -> T:
        """Call `function` on every rank, and return this rank's result if no rank has failed."""
        results: list[T] = []
        self.gather_then(lambda: results.append(function()), lambda _: None)
        return results[0]


def make_coordinator(method: str) -> Coordinator:
    """Return the coordinator for one call of `Checkpoint.<method>`, once every rank has reached that call."""
    if (ranks := find_all_ranks()).size == 1:
        return Coordinator()
    if (world := dist.group.WORLD) is None:
        return _CollectiveCoordinator(ranks)
    require_all_ranks(f"`Checkpoint.{method}`", because="a checkpoint holds the state of each", advice="")
    return _StoreCoordinator(next(_CALL_NUMBERS.setdefault(world, itertools.count())))


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None = None


class _StoreCoordinator(Coordinator):
    def __init__(self, call_number: int) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = open_store(f"checkpoint/{call_number}")
        self._rounds = itertools.count()
        self._timeout = read_timeout(at_least=CHECKPOINT_TIMEOUT_SECONDS)

    def gather_then(self, on_every_rank: Callable[[], T], on_rank_zero: Callable[[list[T]], R]) -> R:
        key = str(next(self._rounds))
        own = _attempt(on_every_rank)
        if self.rank == 0:
            final = _combine([own, *self._gather([f"{key}/{rank}" for rank in range(1, self.size)])], on_rank_zero)
            self._broadcast(key, final)
        else:
            self._store.set(f"{key}/{self.rank}", _serialize(own, self.rank))  # type: ignore[arg-type]
            self._wait(lambda: self._store.check([key]), lambda: [0])
            final = pickle.loads(self._store.get(key))
            self._store.add(f"{key}/read", 1)
        result: R = _unwrap(own, final)
        return result

    def _gather(self, keys: list[str]) -> list[_Outcome]:
        self._wait(
            lambda: self._store.check(keys),
            lambda: [rank for rank, key in enumerate(keys, 1) if not self._store.check([key])],
        )
        outcomes = [pickle.loads(self._store.get(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        return outcomes

    def _broadcast(self, key: str, outcome: _Outcome) -> None:
        self._store.set(key, _serialize(outcome, 0))  # type: ignore[arg-type]
        # Rank 0 hosts the store, so it must not go on, and perhaps exit, before all have read the outcome.
        self._wait(lambda: self._store.add(f"{key}/read", 0) == self.size - 1, lambda: list(range(1, self.size)))
        self._store.delete_key(key)
        self._store.delete_key(f"{key}/read")

    def _wait(self, is_done: Callable[[], bool], find_missing_ranks: Callable[[], list[int]]) -> None:
        timeout = self._timeout
        missing = wait_until(is_done, lambda waited: name_ranks(find_missing_ranks()) if waited > timeout else None)
        if missing is not None:
            raise TimeoutError(
                f"Rank {self.rank} waited {timeout:g} s for {missing} during a checkpoint. "
                f"Set {COLLECTIVE_TIMEOUT_VARIABLE} to wait longer."
            )


class _CollectiveCoordinator(Coordinator):
    works_in_background = False

    def __init__(self, ranks: Peers) -> None:
        self._ranks, self.rank, self.size = ranks, ranks.index, ranks.size

    def gather_then(self, on_every_rank: Callable[[], T], on_rank_zero: Callable[[list[T]], R]) -> R:
        own = _attempt(on_every_rank)
        outcomes = [pickle.loads(data) for data in exchange(self._ranks, _serialize(own, self.rank))]
        combined = _serialize(_combine(outcomes, on_rank_zero), 0) if self.rank == 0 else None
        result: R = _unwrap(own, pickle.loads(exchange(self._ranks, combined)[0]))
        return result


def _combine(outcomes: list[_Outcome], function: Callable[[list[T]], object]) -> _Outcome:
    failed = next((outcome for outcome in outcomes if outcome.error is not None), None)
    return failed or _attempt(lambda: function([outcome.value for outcome in outcomes]))


def _unwrap(own: _Outcome, final: _Outcome) -> Any:
    if (error := own.error or final.error) is not None:
        raise error
    return final.value


def _attempt(function: Callable[[], object]) -> _Outcome:
    try:
        return _Outcome(function())
    except Exception as error:
        return _Outcome(None, error)


def _serialize(outcome: _Outcome, rank: int) -> bytes:
    """Pickle an outcome. An error keeps its type, so that the program's `except` takes the same path on all ranks."""
    if (error := outcome.error) is None:
        return pickle.dumps(outcome)
    try:
        error_copy = pickle.loads(pickle.dumps(error))
    except Exception:
        error_copy = RuntimeError(f"{type(error).__name__}: {error}")
    vars(error_copy).setdefault(ORIGIN_ATTRIBUTE, rank)
    vars(error_copy).setdefault("__notes__", [f"It happened on rank {rank}."])
    return pickle.dumps(_Outcome(None, error_copy))
