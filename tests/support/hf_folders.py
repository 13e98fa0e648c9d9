"""Small Hugging Face folders, written with the safetensors library alone."""

import json
import runpy

import torch
from safetensors.torch import load_file, save_file

from support import ROOT

FusedLlama = runpy.run_path(str(ROOT / "examples" / "fused_llama.py"))["FusedLlama"]

FUSE = {"qkv_concat": True}
INDEX, RECORD = "model.safetensors.index.json", "fabric-compat-weights.json"
Q, K, V = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv")
QKV = "model.layers.0.attention.w_qkv.weight"
EMBEDDING = "model.tok_embeddings.embedding_weight"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 12,
    "intermediate_size": 7,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 2,
    "vocab_size": 11,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "tie_word_embeddings": False,
    "dtype": "float32",
}


def llama_weights(config=CONFIG, dtype=torch.float32):
    hidden, inner, tokens = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    for name, rows in zip("qkvo", (hidden, keys, keys, hidden), strict=True):
        layer |= {f"self_attn.{name}_proj.weight": [rows, hidden], f"self_attn.{name}_proj.bias": [rows]}
    layer |= {f"mlp.{name}_proj.weight": [inner, hidden] for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = [hidden, inner]
    shapes = {"model.embed_tokens.weight": [tokens, hidden], "model.norm.weight": [hidden]}
    for at in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{at}.{key}": shape for key, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = [tokens, hidden]
    generator = torch.Generator().manual_seed(0)
    return {
        key: (0.3 * torch.randn(shape, generator=generator, device="cpu")).to(dtype) for key, shape in shapes.items()
    }


def shard_name(at, count=3):
    return f"model-{at:05}-of-{count:05}.safetensors"


def write_folder(folder, tensors=None, config=CONFIG, shards=3):
    """The keys are dealt out in turns, so that with three shards q, k and v each lie in another."""
    tensors = llama_weights(config) if tensors is None else tensors
    folder.mkdir(parents=True)
    names = ["model.safetensors"] if shards == 1 else [shard_name(at + 1, shards) for at in range(shards)]
    homes = {key: names[at % shards] for at, key in enumerate(tensors)}
    for name in names:
        save_file(
            {key: tensor for key, tensor in tensors.items() if homes[key] == name}, folder / name, {"format": "pt"}
        )
    if shards > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
    if config is not None:
        write_json(folder / "config.json", config)
    return folder


def write_json(path, table):
    path.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")


def read_json(path):
    return json.loads(path.read_bytes())


def tensors_in(folder):
    return {key: tensor for path in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(path).items()}


def contents(folder):
    """Every file below the folder, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_record(folder):
    return {name: data for name, data in contents(folder).items() if name != RECORD}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
