"""The fingerprints by which `verify` compares tensors."""

import math

import pytest
import torch

from fabric_compat.verify._steps import distance, fingerprint

pytestmark = pytest.mark.slow


def test_fingerprints_tell_order_and_estimate_distance():
    weights = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    same, shuffled, near = (
        fingerprint({"a": [variant]}) for variant in (weights.clone(), weights.flip(0), weights * 1.0001)
    )
    old = fingerprint({"a": [weights]})
    assert distance(old, same) == 0
    assert distance(old, shuffled) > 1e-2
    assert 5e-5 < distance(old, near) < 5e-4
    assert distance(fingerprint(["a"]), fingerprint(["b"])) == math.inf
