"""Keep the collectives of the data axis in one order, although each data shard may run other parts of a model.

A rank that needs a collective takes a turn. Every other rank joins that turn, whether it needs it or not: it sends its
shards, or zeros for gradients. So a rank that skips a block, or calls another one, neither hangs nor mixes weights.

The ranks agree on each turn through the store. Once a pass has had the same turns a few times, they follow that
forecast instead, and meet only at the end of the pass. A rank that needs something else first joins the rest of the
forecast, and asks for it at that meeting.
"""

from __future__ import annotations

import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.all_ranks import sum_over_ranks
from fabric_compat.comm.store import open_store
from fabric_compat.internals.torch_autograd import call_after_backward, is_in_backward

FORWARD, BACKWARD = "A forward pass", "A backward pass"
# A forecast keeps its models alive, so it is dropped when this many passes have not used it.
FORECAST_LIFETIME = 16


@dataclass(eq=False)
class Turn:
    """One collective of the data axis."""

    number: int
    # Takes part in the collective on a rank that does not need it.
    join: Callable[[], None]
    # Of the turns that the ranks ask for in a backward pass, the one with the highest priority comes first. A forward
    # pass takes the lowest. This only saves work: any order gives the same result.
    priority: float


class _Report(NamedTuple):
    """What a rank says at a meeting."""

    # The number of the turn that it needs, or None at the end of its pass.
    wanted: int | None
    # The positions of the turns that it joined without needing them.
    unneeded: frozenset[int]
    # The numbers of the weights for which it sent zeros and has no gradient.
    unused_weights: frozenset[int]


@dataclass
class _Forecast:
    turns: tuple[Turn, ...] = ()
    unused_weights: frozenset[int] = frozenset()
    # How often in a row the pass had these turns, and how often it has to before they are followed.
    repeats: int = 0
    needed_repeats: int = 2
    last_pass: int = 0


class _Pass:
    def __init__(self, kind: str, forecast: _Forecast) -> None:
        self.kind, self.forecast = kind, forecast
        self.coming = deque(forecast.turns if forecast.repeats >= forecast.needed_repeats else ())
        self.taken: list[Turn] = []
        self.unneeded: set[int] = set()
        self.used_weights: set[int] = set()
        self.filled_weights: dict[int, Tensor] = {}
        self.last_steps: dict[Callable[[], None], None] = {}
        self.cleanups: list[Callable[[], None]] = []

    def make_report(self, wanted: Turn | None) -> _Report:
        if wanted is not None:
            return _Report(wanted.number, frozenset(), frozenset())
        return _Report(None, frozenset(self.unneeded), frozenset(self.filled_weights.keys() - self.used_weights))


class Lockstep:
    """The turns of all models of one job. They share it, because their collectives share the process groups."""

    def __init__(self) -> None:
        self._store = open_store("lockstep")
        self._numbers = itertools.count()
        self._turns: WeakValueDictionary[int, Turn] = WeakValueDictionary()
        self._forecasts: dict[object, _Forecast] = {}
        self._meetings: Counter[str] = Counter()
        self._old_key: str | None = None
        self._pass: _Pass | None = None
        self._passes = self._open_forwards = self._previous_turns = 0

    def begin_model(self) -> None:
        """Start afresh for a model that all ranks are setting up."""
        self._forecasts.clear()
        self._pass, self._open_forwards = None, 0

    def draw_number(self) -> int:
        """Return a number for a turn or a weight. All ranks have to draw them in the same order."""
        return next(self._numbers)

    def add_turn(self, join: Callable[[], None], priority: float) -> Turn:
        """Return a new turn, which exists for as long as the caller keeps it."""
        turn = Turn(self.draw_number(), join, priority)
        self._turns[turn.number] = turn
        return turn

    def begin_forward(self) -> None:
        if self._open_forwards == 0:
            self._begin(FORWARD, syncs=True)
        self._open_forwards += 1

    def end_forward(self, *, has_failed: bool) -> None:
        """End the pass, if this is its outermost model. After a failure the other ranks may never reach the end."""
        self._open_forwards = max(self._open_forwards - 1, 0)
        if self._open_forwards == 0 and has_failed:
            self._pass = None
        elif self._open_forwards == 0:
            self._end()

    def begin_backward(self, *, syncs: bool) -> None:
        """Begin a pass, unless one is open. It ends after all other callbacks of the running backward pass."""
        if self._pass is None and is_in_backward():
            self._begin(BACKWARD, syncs)
            call_after_backward(lambda: call_after_backward(self._end))

    def call_before_end(self, function: Callable[[], None]) -> None:
        """Call `function` once when this rank has finished the work of the open pass. It may still take turns."""
        if self._pass is not None:
            self._pass.last_steps[function] = None

    def call_after_end(self, function: Callable[[], None]) -> None:
        if self._pass is not None:
            self._pass.cleanups.append(function)

    def note_gradients(self, gradients: Iterable[tuple[int, Tensor, bool | None]]) -> None:
        """Record, just before a reduction, each weight's number and whether this rank sends a gradient or zeros.

        A weight for which all ranks send zeros is left without a gradient, as in one process.
        """
        if self._pass is None:
            return
        for number, weight, is_real in gradients:
            if is_real:
                self._pass.used_weights.add(number)
            elif is_real is not None and weight.grad is None:
                self._pass.filled_weights[number] = weight

    def take(self, turn: Turn) -> None:
        """Join the turns of other ranks until this one is next on all ranks. The caller then makes its collective."""
        if self._pass is not None:
            self._advance(self._pass, turn)

    def _begin(self, kind: str, syncs: bool) -> None:
        self._pass = _Pass(kind, self._forecasts.setdefault((kind, syncs, self._previous_turns), _Forecast()))

    def _advance(self, current: _Pass, wanted: Turn | None) -> list[_Report]:
        """Go on until `wanted` is next. With `None`, go on until all ranks have ended, and return their reports."""
        while True:
            while current.coming:
                current.taken.append(turn := current.coming.popleft())
                if turn is wanted:
                    return []
                current.unneeded.add(len(current.taken) - 1)
                with torch.no_grad():
                    turn.join()
            reports = self._meet(current, current.make_report(wanted))
            asked = [self._turns[report.wanted] for report in reports if report.wanted is not None]
            if not asked:
                return reports
            choose = min if current.kind == FORWARD else max
            current.coming.append(choose(asked, key=lambda turn: (turn.priority, turn.number)))

    def _meet(self, current: _Pass, own: _Report) -> list[_Report]:
        """Return the different reports of all ranks. A rank whose pass went as forecast writes none."""
        key = f"{current.kind}/{self._meetings[current.kind]}"
        usual = _Report(None, frozenset(), current.forecast.unused_weights)
        if own != usual:
            self._write(key, own)
        try:
            because = "the weights are sharded over the data axis"
            writers = sum_over_ranks(own != usual, current.kind, because=because)
        except RuntimeError:
            self._write(key, usual)  # The program may catch the error, and the next meeting has the same key.
            raise
        self._meetings[current.kind] += 1
        if self._old_key is not None and dist.get_rank() == 0:  # All ranks have left the previous meeting.
            self._store.delete_key(self._old_key)
        self._old_key = key if writers else None
        lines = self._store.get(key).splitlines() if writers else []
        reports = {
            rank: _Report(wanted, frozenset(unneeded), frozenset(unused))
            for rank, wanted, unneeded, unused in map(json.loads, lines)
        }
        return [*set(reports.values()), *[usual] * (len(reports) < dist.get_world_size())]

    def _write(self, key: str, report: _Report) -> None:
        fields = [dist.get_rank(), report.wanted, list(report.unneeded), list(report.unused_weights)]
        self._store.append(key, f"{json.dumps(fields)}\n")  # type: ignore[attr-defined]

    def _end(self) -> None:
        if (current := self._pass) is None:
            return
        try:
            for step in list(current.last_steps):
                step()
            reports = self._advance(current, None)
        finally:
            self._pass = None
        for cleanup in current.cleanups:
            cleanup()
        unused_weights = frozenset.intersection(*(report.unused_weights for report in reports))
        for number in unused_weights & current.filled_weights.keys():
            current.filled_weights[number].grad = None
        unneeded = frozenset.intersection(*(report.unneeded for report in reports))
        needed = tuple(turn for position, turn in enumerate(current.taken) if position not in unneeded)
        self._learn(current.forecast, needed, unused_weights)

    def _learn(self, forecast: _Forecast, turns: tuple[Turn, ...], unused_weights: frozenset[int]) -> None:
        """Update the forecasts. Every rank has the same arguments, so all make the same forecasts."""
        if turns != forecast.turns:
            if forecast.repeats >= forecast.needed_repeats:  # A wrong forecast costs collectives.
                forecast.needed_repeats *= 2
            forecast.turns, forecast.repeats = turns, 0
        self._passes += 1
        forecast.repeats += 1
        forecast.unused_weights, forecast.last_pass = unused_weights, self._passes
        self._previous_turns = hash(tuple(turn.number for turn in turns))
        oldest = self._passes - FORECAST_LIFETIME
        self._forecasts = {key: kept for key, kept in self._forecasts.items() if kept.last_pass > oldest}


_locksteps: WeakKeyDictionary[object, Lockstep] = WeakKeyDictionary()


def get_lockstep() -> Lockstep:
    """Return the lockstep of the running job."""
    if (world := dist.group.WORLD) not in _locksteps:
        _locksteps[world] = Lockstep()
    return _locksteps[world]
