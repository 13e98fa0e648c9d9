"""`load_hf_weights` in one process."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fabric_compat import Lite
from fabric_compat.weights import WeightRules, load_hf_weights
from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import jobs as _jobs
from fabric_compat.weights.live.slices import SliceReader
from support.hf_folders import (
    CONFIG,
    EMBEDDING,
    FUSE,
    QKV,
    FusedLlama,
    assert_same,
    llama_weights,
    tensors_in,
    write_folder,
)

TIED = {**CONFIG, "tie_word_embeddings": True}


@pytest.fixture
def src(tmp_path):
    return write_folder(tmp_path / "src")


@pytest.fixture
def converted(tmp_path, src):
    return convert(src, tmp_path / "converted", "mindformers", FUSE)


class Loader(Lite, release="2"):
    def run(self, model, source):
        return load_hf_weights(self.setup(model), source)


WAYS = {
    "rules and config": lambda model, src, converted: load_hf_weights(model, src, "mindformers", FUSE),
    "rules": lambda model, src, converted: load_hf_weights(model, str(src), "mindformers"),
    "the model's rules": lambda model, src, converted: load_hf_weights(model, src),
    "converted": lambda model, src, converted: load_hf_weights(model, converted),
    "converted, said twice": lambda model, src, converted: load_hf_weights(model, converted, "mindformers", FUSE),
    "Lite": lambda model, src, converted: Loader(accelerator="cpu", devices=1).run(model, src),
    "compiled": lambda model, src, converted: load_hf_weights(torch.compile(model, backend="eager"), src),
}


@pytest.mark.parametrize("way", WAYS)
def test_loading_gives_what_converting_gives(src, converted, way):
    model = FusedLlama(CONFIG)
    assert WAYS[way](model, src, converted) == ([], [])
    assert_same(model.state_dict(), tensors_in(converted))


def test_without_rules_weights_and_buffers_load_as_they_are_in_the_models_dtype(tmp_path):
    model, state = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).bfloat16().state_dict()
    state = {key: tensor + 3 for key, tensor in state.items()}
    model.register_buffer("cache", torch.ones(1), persistent=False)
    source = write_folder(tmp_path / "src", {**state, "a.rotary_emb.inv_freq": torch.ones(1)}, None, 1)
    assert load_hf_weights(model, source) == ([], [])
    assert model.weight.dtype == torch.float64
    assert {key: tensor.tolist() for key, tensor in model.state_dict().items()} == {
        k: v.tolist() for k, v in state.items()
    }
    with pytest.raises(ValueError, match="config has no effect"):
        load_hf_weights(model, source, config=FUSE)


@pytest.mark.parametrize("config", [TIED, CONFIG])
def test_a_tied_checkpoint_fills_the_head(tmp_path, config):
    source = write_folder(tmp_path / "src", config=TIED)
    for folder in (source, convert(source, tmp_path / "converted", "mindformers", FUSE)):
        assert load_hf_weights(model := FusedLlama(config), folder) == ([], [])
        for key in (EMBEDDING, "lm_head.weight"):
            assert torch.equal(model.get_parameter(key), llama_weights(TIED)["model.embed_tokens.weight"])


def test_missing_and_unexpected_keys_are_reported(src, converted):
    model = FusedLlama.from_folder(src, num_hidden_layers=1)
    model.score = nn.Linear(1, 1, bias=False)
    keys, expected = load_hf_weights(model, src, strict=False), tensors_in(converted)
    assert keys.missing_keys == ["score.weight"]
    assert sorted(keys.unexpected_keys) == sorted(key for key in expected if ".layers.1." in key)
    assert torch.equal(model.get_parameter(QKV), expected[QKV])


def test_a_model_of_the_first_layers_loads_strictly(src, converted):
    expected = {key: tensor for key, tensor in tensors_in(converted).items() if ".layers.1." not in key}
    for folder in (src, converted):
        model = FusedLlama.from_folder(folder, num_hidden_layers=1)
        assert load_hf_weights(model, folder, num_hidden_layers=1) == ([], [])
        assert_same(model.state_dict(), expected)


def with_flat_order():
    model, parts = FusedLlama(CONFIG), [f"self_attn.{part}_proj" for part in "qkv"]
    model.weight_rules = WeightRules(fuse=[{"parts": parts, "into": "attention.w_qkv", "order": "flat"}])
    return model


def with_head(weight):
    model = FusedLlama(CONFIG)
    model.lm_head.weight = nn.Parameter(weight, requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (lambda: FusedLlama({**CONFIG, "num_hidden_layers": 3}), {}, "Missing: model.layers.2.*strict=False"),
        (lambda: FusedLlama({**CONFIG, "num_hidden_layers": 1}), {}, "Unexpected: model.layers.1.*num_hidden_layers=N"),
        (lambda: FusedLlama(CONFIG), {"num_hidden_layers": 1}, "Missing: model.layers.1"),
        (lambda: FusedLlama(CONFIG), {"num_hidden_layers": 3}, "is 3, but the weights have 2 layers"),
        (lambda: FusedLlama(CONFIG), {"num_hidden_layers": "1"}, "must be a whole number"),
        (lambda: nn.Linear(1, 1), {"strict": False}, "Pass rules that fit both"),
        (lambda: with_head(torch.ones(5, 12)), {"strict": False}, r"\[5, 12\] in the model and \[11, 12\]"),
        (lambda: with_head(torch.ones(11, 12, dtype=torch.int8)), {}, "torch.int8 in the model"),
        (lambda: FusedLlama(TIED), {}, "ties lm_head.weight to .* but they differ"),
        (with_flat_order, {}, "in the order 'grouped', but the model's weight_rules need 'flat'"),
        (lambda: FusedLlama(CONFIG), {"rules": "litgpt"}, "other rules"),
        (lambda: FusedLlama(CONFIG), {"config": {"n_kv_heads": 1}}, r"n_kv_heads=1 \(not 3\)"),
    ],
)
def test_a_refusal_changes_no_weight(converted, build, arguments, message):
    before = copy.deepcopy((model := build()).state_dict())
    with pytest.raises(ValueError, match=message):
        load_hf_weights(model, converted, **arguments)
    assert_same(model.state_dict(), before)


def test_a_model_without_memory_is_refused(src, converted):
    with torch.device("meta"):
        model = FusedLlama(CONFIG)
    with pytest.raises(ValueError, match=r"on the meta device.*to_empty"):
        load_hf_weights(model, src)
    with pytest.raises(ValueError, match="lazy layer"):
        load_hf_weights(nn.LazyLinear(1), src)
    load_hf_weights(model.to_empty(device="cpu"), src)
    assert_same(model.state_dict(), tensors_in(converted))


@pytest.fixture(scope="module")
def recipes_and_results(tmp_path_factory):
    root = tmp_path_factory.mktemp("slices")
    plan = _jobs.plan_conversion_job(write_folder(root / "src"), "mindformers", FUSE)
    _jobs.write_plan(plan, root / "dst", 1)
    return [output for output in plan.outputs if len(output.sources) > 1], tensors_in(root / "dst")


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(data=st.data())
def test_any_slice_through_a_fusion_is_that_of_the_fused_tensor(recipes_and_results, data):
    recipes, whole = recipes_and_results
    recipe = data.draw(st.sampled_from(recipes))
    ends = [data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)) for size in recipe.shape]
    window = tuple(slice(*sorted(end)) for end in ends)
    with SliceReader() as reader:
        assert torch.equal(reader.read(recipe, window), whole[recipe.key][window])


@pytest.mark.parametrize("rank", range(3))
def test_the_example_works_on_a_slice_of_its_groups(src, rank):
    load_hf_weights(model := FusedLlama(CONFIG), src)
    attention, x = model.model.layers[0].attention, torch.randn(2, 5, 12)
    attention.wo, part = nn.Identity(), slice(4 * rank, 4 * rank + 4)
    whole = attention(x)
    attention.w_qkv.register_forward_hook(lambda layer, inputs, output: output.chunk(3, -1)[rank].contiguous())
    torch.testing.assert_close(attention(x), whole[..., part])
