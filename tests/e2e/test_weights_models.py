"""The real thing as the oracle: transformers' logits, from our example model and from litgpt's."""

import filecmp
import json

import pytest
import torch

from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import export_hf_safetensors, load_hf_weights
from support import PROGRAMS, ROOT, execute, run
from support.hf_folders import FUSE, INDEX, FusedLlama, assert_same, contents, read_json, tensors_in, without_record

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:test_weights_models")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LITGPT = ROOT / ".venv-litgpt" / "bin" / "python"
TOKENS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
# What sets each family apart, for transformers and for litgpt. Qwen2 has biases on q, k and v only.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, {"bias": True}),
    "mistral": ({"head_dim": 4}, {}),
    "qwen2": ({"tie_word_embeddings": True}, {"attn_bias": True}),
    "qwen3": ({"head_dim": 8}, {"head_size": 8, "norm_qk": True}),
}
FOR_LITGPT = {"padded_vocab_size": 50, "n_embd": 24, "intermediate_size": 20, "n_layer": 3, "n_head": 6}
FOR_LITGPT |= {"n_query_groups": 2, "rotary_percentage": 1.0, "parallel_residual": False, "bias": False}
FOR_LITGPT |= {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP"}


def saved(family, folder):
    """Biases and norms start out constant, which would hide a wrong order."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0]))
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.5)
    model.save_pretrained(folder, max_shard_size=6000)
    return folder


def pretrained(source):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def assert_same_logits(found, model, tokens, tolerance):
    torch.testing.assert_close(found, model(tokens).logits, rtol=0, atol=tolerance)


def loaded(folder):
    load_hf_weights(model := FusedLlama.from_folder(folder), folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_computes_the_same_and_comes_back_unchanged(tmp_path, family):
    source = saved(family, tmp_path / "src")
    assert len(set(read_json(source / INDEX)["weight_map"].values())) > 3
    converted = convert(source, tmp_path / "converted", FusedLlama, FUSE)
    assert_same_logits(loaded(converted)(TOKENS), pretrained(source), TOKENS, 1e-4)
    for folder in (converted, convert(source, tmp_path / "litgpt", "litgpt")):
        assert without_record(export_hf_safetensors(folder, tmp_path / "back")) == contents(source)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_the_first_layers_after_training(tmp_path, family):
    source, cut = saved(family, tmp_path / "src"), {"num_hidden_layers": 2}
    load_hf_weights(model := FusedLlama.from_folder(source, **cut), source, **cut)
    assert_same_logits(before := model(TOKENS), pretrained_first_layers(source, 2), TOKENS, 1e-4)
    before.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert (model(TOKENS) - before).abs().max() > 0.01
    out = export_hf_safetensors(source, tmp_path / "out", weights=model.state_dict(), rules=model, config_changes=cut)
    assert_same_logits(model(TOKENS), pretrained(out), TOKENS, 1e-4)


def pretrained_first_layers(source, count):
    model = pretrained(source)
    model.model.layers = model.model.layers[:count]
    return model


def test_a_model_of_transformers_loads_without_rules(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    source = saved("qwen2", tmp_path / "src")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    assert load_hf_weights(model, source) == ([], [])
    assert_same(model.state_dict(), pretrained(source).state_dict())
    torch.nn.init.ones_(model.model.embed_tokens.weight)
    export_hf_safetensors(source, tmp_path / "back", weights=model.state_dict())
    assert_same(model.state_dict(), pretrained(tmp_path / "back").state_dict())


@pytest.fixture(scope="module")
def smol():
    """The model, and the tokens of a sentence."""
    from transformers import AutoTokenizer

    text = "Nine query heads share three pairs of keys and values, so a wrong order of rows would show at once."
    return pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids


def assert_is_smol(folder):
    from huggingface_hub import hf_hub_download

    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert filecmp.cmp(folder / name, hf_hub_download(SMOL, name), shallow=False), name


def test_smollm2_fused_gives_the_logits_of_transformers_and_comes_back_unchanged(tmp_path, smol):
    converted = convert(SMOL, tmp_path / "converted", "mindformers", FUSE)
    with torch.no_grad():
        assert_same_logits(loaded(converted)(smol[1]), *smol, 1e-3)
    assert_is_smol(export_hf_safetensors(converted, tmp_path / "back"))


def in_litgpt(tmp_path, jobs):
    """For each converted folder, litgpt's config and tokens, the logits of litgpt's own model."""
    assert LITGPT.exists(), "run `make .venv-litgpt/ready`"
    listed = [[str(folder), config, tokens.tolist()] for folder, config, tokens in jobs]
    finished = execute([LITGPT, PROGRAMS / "litgpt_logits.py", "logits.pt"], tmp_path, stdin=json.dumps(listed))
    assert finished.code == 0, finished.stderr
    return torch.load(tmp_path / "logits.pt")


@pytest.mark.full
def test_smollm2_in_litgpt(tmp_path, smol):
    converted = convert(SMOL, tmp_path / "converted", "litgpt")
    (logits,) = in_litgpt(tmp_path, [(converted, "SmolLM2-135M-Instruct", smol[1])])
    assert_same_logits(logits, *smol, 1e-3)
    assert_is_smol(export_hf_safetensors(converted, tmp_path / "back"))


@pytest.mark.full
def test_every_family_in_litgpt(tmp_path):
    sources = [saved(family, tmp_path / family) for family in FAMILIES]
    jobs = [
        (convert(source, f"{source}-litgpt", "litgpt"), FOR_LITGPT | FAMILIES[source.name][1], TOKENS)
        for source in sources
    ]
    for source, logits in zip(sources, in_litgpt(tmp_path, jobs), strict=True):
        assert_same_logits(logits, pretrained(source), TOKENS, 1e-4)


@pytest.mark.full
def test_smollm2_is_cut_sharded_tuned_and_exported(tmp_path, smol):
    from transformers import AutoTokenizer

    tokens, converted = smol[1], convert(SMOL, tmp_path / "converted", FusedLlama, FUSE)
    assert run(PROGRAMS / "weights_tuning.py", converted, json.dumps(tokens.tolist()), cwd=tmp_path).results == []
    before, after = torch.load(tmp_path / "logits.pt")
    assert_same_logits(before, pretrained_first_layers(SMOL, 2), tokens, 1e-3)
    assert_same_logits(after, pretrained(tmp_path / "tuned"), tokens, 1e-3)
    assert (after - before).abs().max() > 1
    assert read_json(tmp_path / "tuned" / "config.json")["torch_dtype"] == "float32"
    assert "lm_head.weight" not in tensors_in(tmp_path / "tuned")
    assert AutoTokenizer.from_pretrained(tmp_path / "tuned").decode(tokens[0]).startswith("Nine query heads")
