"""Record how an iteration over a loader drew random numbers, so that it can be replayed up to where it stopped."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from fabric_compat.utils.rng import StateProbe, get_states, set_states
from fabric_compat.utils.types import StateDict

T = TypeVar("T")
MAX_RECORDS = 2000
END = object()
# The number of the draw that gives the first batch. The one before it makes the iterator.
FIRST_BATCH = 1


@dataclass
class Position:
    """How far one iteration has come. The fields are keys in checkpoints.

    A draw is one call to the sampler, or to the loader of an iterable dataset.
    """

    epochs: list[int | None]
    batches: int = 0
    draws: int = 0
    # For each draw, the states of the generators that it used and that other code had advanced since the previous draw.
    records: dict[int, dict[str, object]] = field(default_factory=dict)
    has_all_records: bool = True
    # The checksum of the indices drawn so far, which shows whether a replay gave the same ones.
    checksum: int = 0
    # How many batches of indices were drawn, and the checksum of the last. That is enough to check a jump.
    drawn: int | None = 0
    last_checksum: int = 0
    # The fields of an `Order`, if the batches are slices of one.
    order: StateDict | None = None


def read_position(fields: StateDict) -> Position:
    """Return a stored position. Format 1 does not say how many batches were drawn."""
    return replace(Position(**fields), drawn=fields.get("drawn"))


def _encode_indices(indices: object) -> bytes:
    return repr(indices).encode(errors="replace")


def compute_checksum(indices: object) -> int:
    return zlib.crc32(_encode_indices(indices))


class SamplerReplay:
    """Records the draws of one iteration. `later_generators` are those that draws after the first batch may use."""

    def __init__(
        self, generators: Mapping[str, object], later_generators: Mapping[str, object], position: Position
    ) -> None:
        self.generators, self.position = generators, position
        self._probes = {name: StateProbe(generator) for name, generator in generators.items()}
        self._later_probes = {name: self._probes[name] for name in later_generators}
        self.has_drawn_for_batches = False
        self._after_last_draw: dict[str, object] = {}
        self._records_to_replay: Mapping[int, Mapping[str, object]] = {}

    def draw(self, function: Callable[[], T]) -> T:
        """Call `function`, and record the generator states that are needed to repeat the call."""
        position = self.position
        if self._records_to_replay:
            set_states(self.generators, self._records_to_replay.get(position.draws, {}))
        probes = self._probes if position.draws <= FIRST_BATCH else self._later_probes
        result = self._record(function, probes) if probes else function()
        position.draws += 1
        return result

    def _record(self, function: Callable[[], T], probes: Mapping[str, StateProbe]) -> T:
        position, before = self.position, [probe.read() for probe in probes.values()]
        result, moved = function(), {}
        for (name, probe), state in zip(probes.items(), before, strict=True):
            if (now := probe.read()) is not state and now != state:
                self.has_drawn_for_batches = self.has_drawn_for_batches or position.draws >= FIRST_BATCH
                if state != self._after_last_draw.get(name):
                    moved[name] = state
                self._after_last_draw[name] = now
        if moved:
            position.has_all_records = len(position.records) < MAX_RECORDS
            position.records.update({position.draws: moved} if position.has_all_records else {})
        return result

    def start_over(self) -> None:
        self.position.draws, self.position.records, self._after_last_draw = 0, {}, {}

    def indices(self, sampler: Iterable[object], describe: Callable[[], StateDict | None]) -> Iterator[object]:
        """Return an iterator over the sampler whose draws are recorded. `describe` is called before the first batch.

        Like `iter(sampler)`, this draws immediately.
        """
        iterator = self.draw(lambda: iter(sampler))

        def draw_first() -> object:
            self.position.order = describe()
            return next(iterator, END)

        return self._yield_indices(draw_first, partial(next, iterator, END))

    def continue_with(self, iterator: Iterator[object], skipped: int) -> Iterator[object]:
        """Return what `indices` does, for an iterator that has jumped over some batches."""
        self.position.draws, self.position.drawn = FIRST_BATCH + skipped, skipped
        return self._yield_indices(*[partial(next, iterator, END)] * 2)

    def _yield_indices(self, draw_first: Callable[[], object], draw_next: Callable[[], object]) -> Iterator[object]:
        position, index = self.position, self.draw(draw_first)
        while index is not END:
            text = _encode_indices(index)
            position.checksum, position.last_checksum = zlib.crc32(text, position.checksum), zlib.crc32(text)
            position.drawn = (position.drawn or 0) + 1
            yield index
            index = self.draw(draw_next)

    @contextmanager
    def replaying(self, earlier: Position) -> Iterator[None]:
        """Replay the random states that `earlier` recorded, and restore the current ones on exit."""
        now, self._records_to_replay = get_states(self.generators), earlier.records
        try:
            yield
        finally:
            self._records_to_replay = {}
            set_states(self.generators, now)
