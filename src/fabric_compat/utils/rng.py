"""The states of random generators, as plain values that can be compared."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# What a sampler or a dataset draws from unless it has a generator of its own.
SHARED: dict[str, Any] = {"torch": torch.default_generator, "python": random, "numpy": np.random}


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _with_lists(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else _with_lists(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state_of(each) for name, each in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


def of_this_process() -> dict[str, Any]:
    """Only this rank's GPU, and only if it is in use: asking would create a context."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return SHARED
    return {**SHARED, "cuda": torch.cuda.default_generators[torch.cuda.current_device()]}
