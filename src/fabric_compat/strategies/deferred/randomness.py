"""Give recorded draws the random numbers that belong to them, also if the constructor has set a seed in between.

A draw on the meta device leaves its generator as it is. So each recorded draw takes one number, and a state other than
the one that it left shows that the generator was seeded, or restored by `fork_rng`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch

from fabric_compat.utils.rng import get_device_generators, get_state, preserve_states, set_state


@dataclass(eq=False)
class _Stream:
    """The draws between one seeding and the next."""

    generator: torch.Generator
    # Where the next draw starts. It is `None` for the stream that the generator itself continues.
    state: bytes | None


@dataclass(eq=False)
class Draw:
    stream: _Stream
    # Where it started at its first replay. Copies of a layer replay the same draw, and need the same numbers.
    state: bytes | None = None

    @contextmanager
    def repeat(self) -> Iterator[None]:
        stream, generator = self.stream, self.stream.generator
        is_first, self.state = self.state is None, self.state or stream.state or get_state(generator)
        if is_first and stream.state is None:
            yield
            return
        with preserve_states({"own": generator}):
            set_state(generator, self.state)
            yield
            if is_first:
                stream.state = get_state(generator)


class DrawRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each stream, by its generator and by the state in which a draw has left that.
        self._streams: dict[tuple[torch.Generator, bytes], _Stream] = {}

    def record(self, own: torch.Generator | None) -> Draw:
        generator = own or _get_default_generator(self._device)
        stream = self._streams.pop((generator, state := get_state(generator)), None) or _Stream(generator, state)
        torch.rand(1, generator=generator, device=generator.device)
        self._streams[generator, get_state(generator)] = stream
        return Draw(stream)

    def finish(self) -> None:
        """Take back the numbers that were only drawn to tell the streams apart."""
        for generator in {generator for generator, _ in self._streams}:
            if (stream := self._streams.get((generator, get_state(generator)))) is not None:
                set_state(generator, stream.state)
                stream.state = None


def _get_default_generator(device: torch.device) -> torch.Generator:
    generators = get_device_generators(device)
    return cast("torch.Generator", generators.get("cuda", generators["torch"]))
