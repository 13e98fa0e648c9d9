"""The contract of mindformers' converter, with the names and row orders written out."""

import json
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fabric_compat.weights import (
    WeightRules,
    contains_safetensors_files,
    export_hf_safetensors,
    is_hf_safetensors_dir,
    qkv_concat_hf2mg,
)
from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from support.hf_folders import (
    CONFIG,
    FUSE,
    INDEX,
    QKV,
    FusedLlama,
    K,
    Q,
    V,
    assert_same,
    contents,
    llama_weights,
    read_json,
    shard_name,
    tensors_in,
    without_record,
    write_folder,
)

pytestmark = pytest.mark.filterwarnings("error")

NAMES = {
    "model.embed_tokens.weight": "model.tok_embeddings.embedding_weight",
    "model.layers.7.self_attn.q_proj.weight": "model.layers.7.attention.wq.weight",
    "model.layers.7.self_attn.k_proj.bias": "model.layers.7.attention.wk.bias",
    "model.layers.7.self_attn.v_proj.weight": "model.layers.7.attention.wv.weight",
    "model.layers.7.self_attn.o_proj.weight": "model.layers.7.attention.wo.weight",
    "model.layers.7.mlp.gate_proj.weight": "model.layers.7.feed_forward.w1.weight",
    "model.layers.7.mlp.down_proj.weight": "model.layers.7.feed_forward.w2.weight",
    "model.layers.7.mlp.up_proj.weight": "model.layers.7.feed_forward.w3.weight",
    "model.layers.7.input_layernorm.weight": "model.layers.7.attention_norm.weight",
    "model.layers.7.post_attention_layernorm.weight": "model.layers.7.ffn_norm.weight",
    "model.norm.weight": "model.norm_out.weight",
    "output.weight": "lm_head.weight",
}
# Four query heads and two KV heads of two rows each. A row holds 100 for q, 200 for k or 300 for v, plus its number.
FLAT = [100, 101, 102, 103, 104, 105, 106, 107, 200, 201, 202, 203, 300, 301, 302, 303]
GROUPED = [100, 101, 102, 103, 200, 201, 300, 301, 104, 105, 106, 107, 202, 203, 302, 303]
HEADS = {"num_heads": 4, "n_kv_heads": 2, "hidden_size": 8}


def rows(numbers, columns=8):
    return torch.tensor(numbers, dtype=torch.float64)[:, None] + torch.arange(columns) / 16


def numbered_qkv(columns=8):
    return {Q: rows(FLAT[:8], columns), K: rows(FLAT[8:12], columns), V: rows(FLAT[12:], columns)}


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "dst"


@pytest.mark.parametrize("shards", [1, 3])
def test_each_shard_gives_a_file_of_its_name_with_renamed_keys(src, dst, shards):
    write_folder(src, {key: rows([at]) for at, key in enumerate(NAMES)}, None, shards)
    convert(str(src), str(dst), "mindformers", SimpleNamespace(**HEADS, qkv_concat=False))
    assert sorted(path.name for path in dst.glob("*.safetensors")) == sorted(e.name for e in src.glob("*.safetensors"))
    for path in src.glob("*.safetensors"):
        assert_same(load_file(dst / path.name), {NAMES[key]: tensor for key, tensor in load_file(path).items()})
    if shards == 1:
        assert not (dst / "param_name_map.json").exists()
    else:
        expected = {NAMES[key]: name for key, name in read_json(src / INDEX)["weight_map"].items()}
        assert read_json(dst / "param_name_map.json") == expected
        assert not (dst / INDEX).exists()


@pytest.mark.parametrize("config", [{**HEADS, **FUSE}, SimpleNamespace(**HEADS, **FUSE)])
def test_q_k_and_v_of_three_shards_are_fused_into_the_shard_of_q(src, dst, config):
    parts = numbered_qkv()
    convert(write_folder(src, {key: parts[key] for key in (V, Q, K)}, None), dst, "mindformers", config)
    assert_same(load_file(dst / shard_name(2)), {QKV: rows(GROUPED)})
    assert load_file(dst / shard_name(1)) == load_file(dst / shard_name(3)) == {}
    assert read_json(dst / "param_name_map.json") == {QKV: shard_name(2)}
    with safe_open(dst / shard_name(2), "pt") as file:
        assert json.loads(file.metadata()["fabric_compat"])["fused"] == {QKV: {"order": "grouped", "groups": 2}}
    assert without_record(export_hf_safetensors(dst, dst.with_name("back"))) == contents(src)


def test_biases_follow_and_the_same_flag_interleaves_the_mlp(src, dst):
    tensors = {key.replace("weight", "bias"): tensor[:, 0].clone() for key, tensor in numbered_qkv().items()}
    tensors |= {
        "model.layers.0.mlp.gate_proj.weight": rows([1, 2, 3]),
        "model.layers.0.mlp.up_proj.weight": rows([7, 8, 9]),
    }
    found = tensors_in(convert(write_folder(src, tensors, None), dst, "mindformers", {**HEADS, **FUSE}))
    assert found.pop("model.layers.0.attention.w_qkv.bias").tolist() == GROUPED
    assert_same(found, {"model.layers.0.feed_forward.w_gate_hidden.weight": rows([1, 7, 2, 8, 3, 9])})


def test_litgpt_gets_the_flat_order_and_needs_no_head_counts(src, dst):
    convert(write_folder(src, numbered_qkv(), None), dst, "litgpt")
    assert_same(tensors_in(dst), {"transformer.h.0.attn.qkv.weight": rows(FLAT)})


def test_the_size_of_a_head_comes_from_the_shapes(src, dst):
    convert(write_folder(src, numbered_qkv(20), None), dst, "mindformers", {**HEADS, **FUSE, "hidden_size": 20})
    assert_same(tensors_in(dst), {QKV: rows(GROUPED, 20)})


def test_what_config_lacks_comes_from_config_json(src, dst):
    write_folder(src, numbered_qkv(), {"num_attention_heads": 4, "num_key_value_heads": 2})
    convert(src, dst, "mindformers", SimpleNamespace(hidden_size=8, n_kv_heads=None, qkv_concat=True))
    assert_same(tensors_in(dst), {QKV: rows(GROUPED)})
    with pytest.warns(UserWarning, match=r"overrides .* n_kv_heads=1 \(not 2\)"):
        convert(src, dst, "mindformers", {"num_heads": 2, "n_kv_heads": 1, **FUSE})
    assert_same(tensors_in(dst), {QKV: rows(FLAT)})


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_the_reordering_by_itself(kind):
    for flat, expected in ((rows(FLAT), rows(GROUPED)), (torch.tensor(FLAT), torch.tensor(GROUPED))):
        found = qkv_concat_hf2mg(given := kind(flat), 4, 2, 8)
        assert (type(found), found.dtype, found.tolist()) == (type(given), given.dtype, expected.tolist())
    assert qkv_concat_hf2mg(kind(FLAT), 2, 1, 8).tolist() == FLAT
    assert qkv_concat_hf2mg(kind([10, 11, 20, 21, 30, 31]), 2, None, 2).tolist() == [10, 20, 30, 11, 21, 31]
    with pytest.raises(ValueError, match="num_heads=3 and n_kv_heads=2 do not fit"):
        qkv_concat_hf2mg(kind(FLAT), 3, 2, 8)


def test_converting_again_replaces_the_last_result(tmp_path, src, dst):
    convert(write_folder(src), dst, "mindformers")
    single = write_folder(tmp_path / "single", shards=1)
    convert(single, dst, "mindformers", FUSE)
    assert sorted(os.listdir(dst)) == ["config.json", "fabric-compat-weights.json", "model.safetensors"]
    assert QKV in tensors_in(dst)
    assert sorted(os.listdir(tmp_path)) == ["dst", "single", "src"]
    assert (dst / "model.safetensors").stat().st_mode == (dst / "config.json").stat().st_mode


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src_dir": 1}, "src_dir must be the path"),
        ({"src_dir": b"src"}, "src_dir must be the path"),
        ({"dst_dir": None}, "dst_dir must be the path"),
        ({"dst_dir": ""}, "dst_dir must be the path"),
        ({"dst_dir": "s3://bucket/out"}, "is the URL"),
        ({"src_dir": "nowhere"}, "There is no folder nowhere"),
        ({"src_dir": "src/nowhere"}, "There is no folder src/nowhere. Pass"),
        ({"src_dir": "src/config.json"}, "is a file"),
        ({"src_dir": "empty"}, "holds no .safetensors files"),
        ({"src_dir": "other"}, "holds no Hugging Face weights"),
        ({"model": "mindformer"}, "Did you mean 'mindformers'"),
        ({"model": torch.nn.Linear}, "weight_rules"),
        ({"model": None}, "does not say how to convert"),
        ({"config": {"qkv_concat": 1}}, "qkv_concat in config must be True or False, not 1"),
        ({"config": {"qkv_concate": True}}, "Did you mean 'qkv_concat'"),
        ({"config": {"num_kv_heads": 2, **FUSE}}, "Did you mean 'n_kv_heads'"),
        ({"config": {"num_heads": 0}}, "whole number above 0"),
        ({"config": "config.json"}, "Pass an object or a mapping"),
        ({"model": "litgpt", "config": {"qkv_concat": False}}, "always fuse"),
        ({"model": WeightRules({"model": "net"}), "config": FUSE}, "fuse nothing"),
        ({"workers": 0}, "workers must be a whole number"),
    ],
)
def test_a_bad_argument(tmp_path, monkeypatch, src, change, message):
    monkeypatch.chdir(tmp_path)
    write_folder(src), write_folder(tmp_path / "other", {"fc.weight": rows([1])}, None, 1), os.mkdir("empty")
    with pytest.raises(ValueError, match=message):
        convert(**{"src_dir": "src", "dst_dir": "dst", "model": "mindformers", **change})
    assert sorted(os.listdir()) == ["empty", "other", "src"]


def test_telling_folders_apart(tmp_path, src, dst):
    convert(write_folder(src), dst, FusedLlama)
    folders = (src, str(dst), tmp_path, tmp_path / "nowhere", src / "config.json")
    assert [contains_safetensors_files(folder) for folder in folders] == [True, True, False, False, False]
    assert [is_hf_safetensors_dir(folder, "mindformers") for folder in folders] == [True, False, False, False, False]
    with pytest.raises(ValueError, match="converted already"):
        convert(dst, tmp_path / "twice", "mindformers")
    (dst / "fabric-compat-weights.json").unlink()
    assert not is_hf_safetensors_dir(dst, "mindformers")


def test_only_whole_segments_match_and_unknown_keys_pass_with_a_warning(src, dst):
    tensors = {key: rows([at]) for at, key in enumerate(["model.norm_out.weight", "my_output.weight", "score.weight"])}
    with pytest.warns(UserWarning, match="do not know model.norm_out.weight, my_output.weight, score.weight") as caught:
        convert(write_folder(src, {**tensors, Q: rows([9])}, None, 1), dst, "mindformers")
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(tensors_in(dst), {**tensors, "model.layers.0.attention.wq.weight": rows([9])})


@pytest.mark.parametrize(
    "name",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float4_e2m1fn_x2",
        "int64",
        "int8",
        "uint16",
        "bool",
    ],
)
def test_every_dtype_passes_unchanged(src, dst, name):
    dtype = getattr(torch, name)
    raw = {
        key: torch.randint(2 if name == "bool" else 256, (len(tensor), 8 * dtype.itemsize), dtype=torch.uint8)
        for key, tensor in numbered_qkv().items()
    }
    write_folder(src, {key: tensor.view(dtype) for key, tensor in raw.items()}, None)
    found = tensors_in(convert(src, dst, "mindformers", {**HEADS, **FUSE}))[QKV]
    assert found.dtype == dtype
    assert torch.equal(found.view(torch.uint8), torch.cat(list(raw.values()))[[FLAT.index(name) for name in GROUPED]])
    assert without_record(export_hf_safetensors(dst, dst.with_name("back"))) == contents(src)


@pytest.mark.parametrize(("rules", "has_head"), [("mindformers", False), ("litgpt", True)])
def test_a_tied_head_is_written_only_for_rules_that_ask(src, dst, rules, has_head):
    convert(write_folder(src, config={**CONFIG, "tie_word_embeddings": True}), dst, rules, FUSE)
    assert ("lm_head.weight" in tensors_in(dst)) == has_head
    if has_head:
        assert torch.equal(tensors_in(dst)["lm_head.weight"], tensors_in(src)["model.embed_tokens.weight"])
    assert without_record(export_hf_safetensors(dst, dst.with_name("back"))) == contents(src)


def test_a_hub_cache_of_links_with_its_tokenizer(tmp_path, src, dst):
    blobs = write_folder(tmp_path / "blobs")
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja", "optimizer.pt", "._model.safetensors"):
        (blobs / name).write_text(name)
    src.mkdir()
    for name in os.listdir(blobs):
        (src / name).symlink_to(f"../blobs/{name}")
    before = contents(blobs)
    back = export_hf_safetensors(convert(src, dst, "mindformers", FUSE), tmp_path / "back")
    assert contents(blobs) == before
    assert not any(path.is_symlink() for path in dst.iterdir())
    del before["optimizer.pt"], before["._model.safetensors"]
    assert without_record(back) == before


@pytest.mark.parametrize(
    ("stray", "shards"), [("consolidated.safetensors", 3), ("consolidated.safetensors", 1), ("model.safetensors", 3)]
)
def test_the_weights_are_those_that_transformers_would_load(src, dst, stray, shards):
    save_file({"output.weight": rows([1])}, write_folder(src, shards=shards) / stray)
    with pytest.warns(UserWarning, match="Left out"):
        convert(src, dst, "mindformers")
    assert len(tensors_in(dst)) == (1 if stray == "model.safetensors" else len(llama_weights()))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    sizes=st.tuples(*[st.integers(1, 4)] * 4),
    shards=st.integers(1, 5),
    tied=st.booleans(),
    rules=st.sampled_from([("mindformers", None), ("mindformers", FUSE), ("litgpt", None)]),
)
def test_the_round_trip_gives_the_same_files(tmp_path_factory, sizes, shards, tied, rules):
    (groups, per_group, size, inner), root = sizes, tmp_path_factory.mktemp("trip")
    config = {**CONFIG, "num_attention_heads": groups * per_group, "num_key_value_heads": groups}
    config |= {"hidden_size": groups * per_group * size, "intermediate_size": inner, "tie_word_embeddings": tied}
    tensors = {**llama_weights(config, torch.bfloat16), "step": torch.tensor(3), "none": torch.zeros(0, 2)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The rules")
        convert(write_folder(root / "src", tensors, config, shards), root / "dst", *rules)
    assert without_record(export_hf_safetensors(root / "dst", root / "back")) == contents(root / "src")
