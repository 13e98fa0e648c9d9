"""Recording how a pass over a loader drew random numbers, so that it can be played again up to where it stopped."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fabric_compat.utils.rng import get_states, set_states

T = TypeVar("T")
MAX_RECORDS = 2000
END: Any = object()


@dataclass
class Position:
    """How far one pass has come. A draw is one call to the sampler, or to an iterable dataset's loader."""

    epochs: list[int | None]
    batches: int = 0
    draws: int = 0
    # By draw, the generators that it used and that something else had moved since the draw before.
    records: dict[int, dict[str, Any]] = field(default_factory=dict)
    has_all_records: bool = True
    # Of the indices drawn. It shows whether playing them again has worked.
    checksum: int = 0


class SamplerReplay:
    def __init__(self, generators: Mapping[str, Any], position: Position) -> None:
        self.generators, self.position = generators, position
        self._left: dict[str, Any] = {}
        self._script: Mapping[int, Mapping[str, Any]] = {}

    def draw(self, function: Callable[[], T]) -> T:
        position = self.position
        set_states(self.generators, self._script.get(position.draws, {}))
        before = get_states(self.generators)
        result = function()
        used = {name: state for name, state in get_states(self.generators).items() if state != before[name]}
        if moved := {name: before[name] for name in used if before[name] != self._left.get(name)}:
            position.has_all_records = len(position.records) < MAX_RECORDS
            position.records.update({position.draws: moved} if position.has_all_records else {})
        self._left.update(used)
        position.draws += 1
        return result

    def start_over(self) -> None:
        self.position.draws, self.position.records, self._left = 0, {}, {}

    def indices(self, sampler: Any) -> Iterator[Any]:
        """As `iter(sampler)` does, this draws at once."""
        return self._each_index(self.draw(lambda: iter(sampler)))

    def _each_index(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while (index := self.draw(lambda: next(iterator, END))) is not END:
            self.position.checksum = zlib.crc32(repr(index).encode(errors="replace"), self.position.checksum)
            yield index

    @contextmanager
    def replaying(self, earlier: Position) -> Iterator[None]:
        """Each draw gets the generators as it had them in `earlier`. Afterwards they are as they are now."""
        now, self._script = get_states(self.generators), earlier.records
        try:
            yield
        finally:
            self._script = {}
            set_states(self.generators, now)
