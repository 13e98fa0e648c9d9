"""The ranks of one save or restore. They talk through the store, which a background thread may use beside training."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from fabric_compat.comm.rank_monitor import TIMEOUT_VARIABLE, require_all_ranks
from fabric_compat.comm.waiting import name_ranks, pauses, seconds_from
from fabric_compat.internals.torch_distributed import _get_default_store

T = TypeVar("T")
R = TypeVar("R")
# Long, because the others may be writing.
_TIMEOUT_SECONDS = 3600.0
_CALL_NUMBERS: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


class Coordinator:
    """One process by itself."""

    rank, size = 0, 1

    def together(self, each: Callable[[], T], then: Callable[[list[T]], R]) -> R:
        """Call `each` on every rank, and `then` on rank 0 with the results. All get its result, or the first error."""
        return then([each()])

    def first(self, function: Callable[[], R]) -> R:
        return self.together(lambda: None, lambda _: function())

    def all(self, function: Callable[[], T]) -> T:
        """This rank's own result, if no rank has failed."""
        results: list[T] = []
        self.together(lambda: results.append(function()), lambda _: None)
        return results[0]


def team_for(call: str) -> Coordinator:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Coordinator()
    require_all_ranks(f"`Checkpoint.{call}`", because="a checkpoint holds the state of each", advice="")
    return _Ranks(next(_CALL_NUMBERS.setdefault(dist.group.WORLD, itertools.count())))


class _Ranks(Coordinator):
    def __init__(self, call: int) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"fabric-compat/checkpoint/{call}", _get_default_store())
        self._rounds = itertools.count()

    def together(self, each: Callable[[], T], then: Callable[[list[T]], R]) -> R:
        key = str(next(self._rounds))
        own = _attempt(each)
        if self.rank == 0:
            outcomes = [own, *self._collect([f"{key}/{rank}" for rank in range(1, self.size)])]
            failed = next((each for each in outcomes if each[1] is not None), None)
            verdict = failed or _attempt(lambda: then([value for value, _ in outcomes]))
            self._announce(key, verdict)
        else:
            self._store.set(f"{key}/{self.rank}", _packed(own, self.rank))  # type: ignore[arg-type]
            self._wait(lambda: self._store.check([key]), lambda: [0])
            verdict = pickle.loads(self._store.get(key))
            self._store.add(f"{key}/read", 1)
        if (error := own[1] or verdict[1]) is not None:
            raise error
        return verdict[0]  # type: ignore[no-any-return]

    def _collect(self, keys: list[str]) -> list[tuple[Any, Exception | None]]:
        self._wait(
            lambda: self._store.check(keys),
            lambda: [rank for rank, key in enumerate(keys, 1) if not self._store.check([key])],
        )
        outcomes = [pickle.loads(self._store.get(each)) for each in keys]
        for each in keys:
            self._store.delete_key(each)
        return outcomes

    def _announce(self, key: str, verdict: tuple[Any, Exception | None]) -> None:
        self._store.set(key, _packed(verdict, 0))  # type: ignore[arg-type]
        # The store ends with this process.
        self._wait(lambda: self._store.add(f"{key}/read", 0) == self.size - 1, lambda: list(range(1, self.size)))
        self._store.delete_key(key)
        self._store.delete_key(f"{key}/read")

    def _wait(self, is_done: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        deadline = time.monotonic() + (timeout := seconds_from(TIMEOUT_VARIABLE, _TIMEOUT_SECONDS))
        for pause in pauses():
            if is_done():
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Rank {self.rank} waited {timeout:g} s for {name_ranks(absent())} during a checkpoint. "
                    f"Set {TIMEOUT_VARIABLE} to wait longer."
                )
            time.sleep(pause)


def _attempt(function: Callable[[], T]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


def _packed(outcome: tuple[Any, Exception | None], rank: int) -> bytes:
    """The other ranks get an error of the same type, so that a program's `except` takes the same path on all."""
    value, error = outcome
    if error is None:
        return pickle.dumps((value, None))
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    vars(twin).setdefault("__notes__", [f"It happened on rank {rank}."])
    return pickle.dumps((None, twin))
