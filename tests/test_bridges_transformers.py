"""The bridges for transformers give what the old release gave."""

import pytest
import torch

from bridging import Replay, list_unused_bridges, read_recording
from fabric_compat.bridges.transformers._adamw import AdamW
from fabric_compat.bridges.transformers.tokenizers import encode_plus
from support import run, write


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    pytest.importorskip("transformers", minversion="5")
    return Replay("transformers_uses", tmp_path_factory.mktemp("transformers"))


@pytest.mark.full
@pytest.mark.parametrize("name", read_recording("transformers_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name, tolerance=1e-12 if name.startswith("adamw") else 1e-6)


@pytest.mark.full
def test_every_bridge_is_used(replay):
    assert list_unused_bridges("transformers", replay) == []


@pytest.mark.full
def test_an_installed_package_does_not_see_the_removed_methods_of_tokenizers(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    write(tmp_path / "site-packages" / "probe.py", "def has(value, name): return hasattr(value, name)")
    program = """
        import json, sys
        sys.path.append("site-packages")
        from probe import has
        from transformers import PreTrainedTokenizerBase

        tokenizer = PreTrainedTokenizerBase(pad_token="[PAD]")
        found = [has(tokenizer, "encode_plus"), hasattr(tokenizer, "encode_plus"), tokenizer.pad_token]
        print("RESULT", json.dumps(found))
    """
    finished = run("--lightning", "1.7", write(tmp_path / "train.py", program), cwd=tmp_path)
    assert finished.result == [False, True, "[PAD]"]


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
