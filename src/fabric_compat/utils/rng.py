"""Capture and restore random generators. Their states are plain values, which can be compared and pickled."""

from __future__ import annotations

import _random
import ctypes
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from fabric_compat.utils.devices import (
    XLAGenerator,
    find_named_device,
    find_own_gpu,
    is_xla_running,
    list_used_gpus,
    name_device,
)
from fabric_compat.utils.types import StateDict

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# The CPU's default generators, from which a sampler or a dataset draws unless it has its own. The keys are stored.
GLOBAL_GENERATORS: dict[str, object] = {"torch": torch.default_generator, "python": random, "numpy": np.random}
# The Mersenne Twister's 624 words, and its position among them.
_TWISTER_BYTES = 4 * 625


def get_process_generators() -> dict[str, object]:
    """Return the global generators, and those of the devices that this rank uses. No CUDA context is created."""
    generators = {**GLOBAL_GENERATORS, **({"xla": XLAGenerator()} if is_xla_running() else {})}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for index in (find_own_gpu().index, *list_used_gpus()):
            generators[name_device(torch.device("cuda", index))] = torch.cuda.default_generators[index]
    return generators


def set_process_states(states: Mapping[str, object]) -> None:
    """Restore the states of `get_process_generators`, also those of GPUs that the program has yet to use."""
    generators = get_process_generators()
    for name in states.keys() - generators.keys():
        device = find_named_device(name) if name.startswith("cuda") else None
        if device is not None and name_device(device) == name:
            generators[name] = get_device_generators(device)["cuda"]
    set_states(generators, states)


def get_device_generators(device: torch.device) -> dict[str, object]:
    """Return the global generators, and that of `device` if it is a GPU. CUDA is initialized if need be."""
    if device.type != "cuda":
        return GLOBAL_GENERATORS
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return {**GLOBAL_GENERATORS, "cuda": torch.cuda.default_generators[device.index]}


def get_state(generator: Any) -> Any:
    """Return the state of one of the `GENERATOR_TYPES` or `GLOBAL_GENERATORS`. For torch's it is `bytes`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _replace_arrays(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _replace_arrays(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _replace_arrays(state: object) -> object:
    if isinstance(state, dict):
        return {key: _replace_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _peek_at_numpy() -> object:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is np.random.MT19937 else None


def _peek_at_python(generator: random.Random) -> object:
    """Return the memory of the object itself, in which CPython keeps the twister."""
    header = object.__basicsize__
    twister = ctypes.string_at(id(generator) + header, _random.Random.__basicsize__ - header)
    return twister, vars(generator).get("gauss_next")


class StateProbe:
    """Reads one generator's state again and again.

    Python and NumPy take tens of microseconds to give a state, so they are asked only when its memory has changed.
    """

    def __init__(self, generator: object) -> None:
        self._generator = generator
        self._state: object = None
        self._memory: object = None
        self._peek: Callable[[], object] = _peek_at_numpy if generator is np.random else lambda: None
        if type(instance := getattr(getattr(generator, "getstate", None), "__self__", None)) is random.Random:
            self._peek = partial(_peek_at_python, instance)

    def read(self) -> object:
        """Return what `get_state` does. It is the same object as before if the state is known not to have changed."""
        if (memory := self._peek()) is None or memory != self._memory:
            self._state = get_state(self._generator)
            # NumPy keeps a spare normal number elsewhere, and would hand it out without a change of that memory.
            self._memory = None if isinstance(self._state, dict) and self._state.get("has_gauss") else memory
        return self._state


def get_states(generators: Mapping[str, object]) -> StateDict:
    """Return the state of each generator. `get_states(GLOBAL_GENERATORS)` captures `random`, NumPy and torch."""
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, object], states: Mapping[str, object]) -> None:
    """Restore each generator that has a state under its name, and leave the others alone."""
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextmanager
def preserve_states(generators: Mapping[str, object]) -> Iterator[None]:
    """Undo whatever the block draws from these generators."""
    before = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, before)
