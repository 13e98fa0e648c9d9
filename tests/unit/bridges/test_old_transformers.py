"""The stand-ins for what transformers removed, used directly."""

import pytest
import torch

from fabric_compat.bridges.transformers._adamw import AdamW
from fabric_compat.bridges.transformers.tokenizers import encode_plus


@pytest.mark.parametrize("seed", range(3))
def test_adamw_equals_adam_without_eps_and_decay(seed):
    weights = []
    for cls in (AdamW, torch.optim.Adam):
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(5, generator=generator, dtype=torch.float64, requires_grad=True)
        optimizer = cls([weight], lr=0.1, eps=0)
        for _ in range(4):
            weight.grad = torch.randn(5, generator=generator, dtype=torch.float64)
            optimizer.step()
        weights.append(weight)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("settings", [{"lr": -1}, {"eps": -1}, {"betas": (0.9, 1.0)}], ids=str)
def test_adamw_names_a_bad_setting(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}="):
        AdamW([torch.zeros(1)], **settings)


def test_encode_plus_does_not_take_tokens_for_a_batch():
    with pytest.raises(TypeError, match="is_split_into_words=True"):
        encode_plus(None, ["dog", "##s"])
