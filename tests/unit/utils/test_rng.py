"""Capturing and restoring random generators."""

import pickle
import random

import numpy as np
import pytest
import torch

from fabric_compat.utils import rng


def draw(generator):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


@pytest.mark.parametrize(
    "generator",
    [torch.Generator(), random.Random(), np.random.RandomState(), np.random.default_rng(), random, np.random],
    ids=["torch", "Random", "RandomState", "Generator", "random", "numpy.random"],
)
def test_a_pickled_state_repeats_the_draws(generator):
    state = pickle.loads(pickle.dumps(rng.get_state(generator)))
    first = [draw(generator) for _ in range(3)]
    assert rng.get_state(generator) != state
    rng.set_state(generator, state)
    assert [draw(generator) for _ in range(3)] == first


def test_draws_in_a_preserving_block_are_undone():
    with rng.preserve_states(rng.GLOBAL_GENERATORS):
        inside = [draw(generator) for generator in rng.GLOBAL_GENERATORS.values()]
    assert [draw(generator) for generator in rng.GLOBAL_GENERATORS.values()] == inside
