"""Record how an iteration over a loader drew random numbers, so that it can be replayed up to where it stopped."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from fabric_compat.utils.rng import get_states, set_states

T = TypeVar("T")
MAX_RECORDS = 2000
END = object()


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


class SamplerReplay:
    def __init__(self, generators: Mapping[str, object], position: Position) -> None:
        self.generators, self.position = generators, position
        self._after_last_draw: dict[str, object] = {}
        self._records_to_replay: Mapping[int, Mapping[str, object]] = {}

    def draw(self, function: Callable[[], T]) -> T:
        """Call `function`, and record the generator states that are needed to repeat the call."""
        position = self.position
        set_states(self.generators, self._records_to_replay.get(position.draws, {}))
        before = get_states(self.generators)
        result = function()
        used = {name: state for name, state in get_states(self.generators).items() if state != before[name]}
        if moved := {name: before[name] for name in used if before[name] != self._after_last_draw.get(name)}:
            position.has_all_records = len(position.records) < MAX_RECORDS
            position.records.update({position.draws: moved} if position.has_all_records else {})
        self._after_last_draw.update(used)
        position.draws += 1
        return result

    def start_over(self) -> None:
        self.position.draws, self.position.records, self._after_last_draw = 0, {}, {}

    def indices(self, sampler: Iterable[object]) -> Iterator[object]:
        """Return an iterator over the sampler whose draws are recorded.

        Like `iter(sampler)`, this draws immediately.
        """
        return self._yield_indices(self.draw(lambda: iter(sampler)))

    def _yield_indices(self, iterator: Iterator[object]) -> Iterator[object]:
        while (index := self.draw(lambda: next(iterator, END))) is not END:
            self.position.checksum = zlib.crc32(repr(index).encode(errors="replace"), self.position.checksum)
            yield index

    @contextmanager
    def replaying(self, earlier: Position) -> Iterator[None]:
        """Replay the random states that `earlier` recorded, and restore the current ones on exit."""
        now, self._records_to_replay = get_states(self.generators), earlier.records
        try:
            yield
        finally:
            self._records_to_replay = {}
            set_states(self.generators, now)
