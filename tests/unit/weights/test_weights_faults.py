"""What goes wrong in a conversion says why, and changes neither the source nor the last result."""

import errno
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import export_hf_safetensors
from fabric_compat.weights import jobs as _jobs
from fabric_compat.weights.files import pool as _pool
from support import conversion_faults, write
from support.conversion_faults import SECOND, cut, refused
from support.hf_folders import (
    CONFIG,
    FUSE,
    INDEX,
    RECORD,
    K,
    Q,
    assert_same,
    llama_weights,
    read_json,
    tensors_in,
    write_json,
)

src, dst = conversion_faults.src, conversion_faults.dst


def listing(key, name):
    return lambda src: write_json(src / INDEX, {"weight_map": {**read_json(src / INDEX)["weight_map"], key: name}})


def configured(**changes):
    return lambda src: write_json(src / "config.json", {**CONFIG, **changes})


def holding(changes):
    def damage(src):
        tensors = {key: tensor for key, tensor in {**llama_weights(), **changes}.items() if tensor is not None}
        for path in src.glob("model*"):
            path.unlink()
        save_file(tensors, src / "model.safetensors")

    return damage


def broken_link(src):
    (src / SECOND).unlink()
    (src / SECOND).symlink_to("gone")


def repeated(src):
    save_file({**load_file(src / SECOND), "model.embed_tokens.weight": torch.zeros(1)}, src / "next")
    (src / "next").replace(src / SECOND)


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"
DAMAGES = {
    "missing shard": (lambda src: (src / SECOND).unlink(), f"lists {SECOND}, missing"),
    "broken link": (broken_link, f"lists {SECOND}, missing"),
    "cut in the data": (cut(-1), f"{SECOND} .* is cut short"),
    "cut in the header": (cut(20), f"{SECOND} .* is cut short"),
    "empty": (cut(0), rf"{SECOND} \(0 bytes\) is cut short"),
    "pointer": (lambda src: (src / SECOND).write_text(LFS), "Git LFS pointer.*git lfs pull"),
    "pointer as index": (lambda src: (src / INDEX).write_text(LFS), "Git LFS pointer"),
    "parent": (listing(Q, f"../dst/{SECOND}"), "points outside its folder"),
    "parent on Windows": (listing(Q, f"..\\dst\\{SECOND}"), "points outside its folder"),
    "absolute": (listing(Q, f"/{SECOND}"), "points outside its folder"),
    "not a shard": (listing(Q, "config.json"), "not the name of a .safetensors file"),
    "not a name": (listing(Q, 2), "lists 2, which"),
    "stale index": (listing("lost.weight", SECOND), "puts lost.weight in .*, which lacks it"),
    "no map": (lambda src: write_json(src / INDEX, {}), "has no weight_map"),
    "one key twice": (repeated, "model.embed_tokens.weight is in both"),
    "two keys to one": (holding({"output.weight": torch.zeros(1)}), "Both .* would become lm_head.weight"),
    "incomplete group": (holding({K: None}), f"Cannot fuse .* but not {K}"),
    "incomplete biases": (holding({K.replace("weight", "bias"): None}), "but not .*k_proj.bias"),
    "mixed dtypes": (holding({K: torch.zeros(6, 12).half()}), "F32, F16, F32"),
    "other columns": (holding({K: torch.zeros(6, 11)}), "no rows of one size"),
    "unequal pair": (holding({"model.layers.0.mlp.up_proj.weight": torch.zeros(6, 12)}), "Cannot interleave"),
    "quantised": (holding({Q + "_scale": torch.zeros(1)}), "Only a weight and a bias can be fused"),
    "other heads": (configured(num_key_value_heads=1), "num_heads=6 and n_kv_heads=1 do not fit"),
    "uneven heads": (configured(num_key_value_heads=4, num_attention_heads=6), "do not fit"),
    "other head size": (configured(head_dim=4), "head_dim=4 do not fit"),
    "other hidden size": (configured(hidden_size=13), "hidden_size=13 does not fit"),
    "heads as text": (configured(num_attention_heads="six"), "num_attention_heads in .*config.json must be"),
    "no heads": (lambda src: (src / "config.json").unlink(), "needs the head counts"),
    "bad JSON": (lambda src: (src / "config.json").write_text("{\n'a': 1}"), "config.json is not valid JSON.*line 2"),
    "a comment": (lambda src: (src / "config.json").write_text("// mine\n{}"), "not valid JSON.*in '// mine'"),
    "a list": (lambda src: (src / "config.json").write_text("[1]"), r"in braces, but holds \[1\]"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_source(tmp_path, src, dst, name):
    damage, message = DAMAGES[name]
    damage(src)
    refused(tmp_path, message, lambda: convert(src, dst, "mindformers", FUSE))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("src", "would change the source"),
        ("src/inside", "would change the source"),
        ("link", "would change the source"),
        (".", "would change the source"),
        ("notes", "holds what no earlier conversion wrote: a.txt"),
        ("notes/a.txt", "is a file"),
        ("export", "holds what no earlier conversion wrote"),
    ],
)
def test_a_destination_that_is_not_ours(tmp_path, src, dst, name, message):
    write(tmp_path / "notes" / "a.txt", "mine"), (tmp_path / "link").symlink_to(src)
    export_hf_safetensors(dst, tmp_path / "export")
    refused(tmp_path, message, lambda: convert(src, tmp_path / name, "mindformers"))


@pytest.mark.parametrize("name", ["tuned.pt", SECOND])
def test_what_the_user_has_put_in_our_folder_is_not_lost(tmp_path, src, dst, name):
    save_file({"trained": torch.ones(1)}, dst / name)
    refused(tmp_path, f"no earlier conversion wrote: {name}", lambda: convert(src, dst, "mindformers"))


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch, src, dst):
    monkeypatch.chdir(dst)
    refused(tmp_path, "the current folder", lambda: convert(src, ".", "mindformers"))


def test_a_damaged_result_an_empty_folder_and_a_link_are_filled(tmp_path, src, dst):
    expected = tensors_in(convert(src, tmp_path / "new" / "deep", "mindformers"))
    (dst / SECOND).write_bytes(b"cut"), (tmp_path / "empty [1]").mkdir(), (tmp_path / "link").symlink_to(dst)
    for name in ("link", "empty [1]"):
        assert_same(tensors_in(convert(src, tmp_path / name, "mindformers")), expected)
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "format 2, not 1. Upgrade"), ({"origins": {"a": 1}}, "is damaged"), ({"files": 1}, "is damaged")],
)
def test_a_record_that_cannot_be_read(tmp_path, dst, change, message):
    write_json(dst / RECORD, {**read_json(dst / RECORD), **change})
    refused(tmp_path, message, lambda: export_hf_safetensors(dst, tmp_path / "back"))


def test_a_record_cannot_send_a_file_elsewhere(tmp_path, dst):
    (dst / RECORD).write_text((dst / RECORD).read_text().replace(f'"file": "{SECOND}', f'"file": "../{SECOND}'))
    refused(tmp_path, "points outside", lambda: export_hf_safetensors(dst, tmp_path / "back"))


@pytest.mark.parametrize(
    ("error", "message"), [(OSError(errno.ENOSPC, "No space left"), "as it was.*No space"), (KeyboardInterrupt(), None)]
)
def test_a_failure_between_shards(tmp_path, monkeypatch, src, dst, error, message):
    def write_shard(shard, folder, stock=_pool.write_shard):
        if shard.name == SECOND:
            raise error
        stock(shard, folder)

    monkeypatch.setattr(_pool, "write_shard", write_shard)
    refused(tmp_path, message, lambda: convert(src, dst, "mindformers", FUSE), type(error))


def test_a_failure_between_the_two_renames(tmp_path, monkeypatch, src, dst):
    def rename(path, target, stock=Path.rename):
        if path.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        return stock(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    refused(tmp_path, "Input/output", lambda: convert(src, dst, "mindformers", FUSE), OSError)


def test_a_small_job_starts_no_process(tmp_path, monkeypatch, src):
    monkeypatch.setattr(_pool.subprocess, "Popen", None)
    assert len(tensors_in(convert(src, tmp_path / "dst", "mindformers", workers=3))) == len(llama_weights())


def test_a_conversion_under_way_is_left_alone_by_another(tmp_path, src, dst):
    _jobs.write_plan(
        _jobs.plan_conversion_job(src, "litgpt", None), dst, 1, lambda size: convert(src, dst, "mindformers")
    )
    assert_same(tensors_in(dst), tensors_in(convert(src, tmp_path / "alone", "litgpt")))
