"""A probe gives the state that the generator itself gives."""

import random

import numpy as np
import pytest
import torch

from fabric_compat.utils.rng import StateProbe, get_state


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random, random.random),
        (random, lambda: random.gauss(0, 1)),
        (np.random, np.random.rand),
        (np.random, np.random.randn),
        (torch.default_generator, lambda: torch.rand(())),
    ],
)
def test_it_notices_every_draw(generator, draw):
    probe = StateProbe(generator)
    for _ in range(700):  # The twister renews its words after 624.
        assert probe.read() == probe.read() == get_state(generator)
        draw()
