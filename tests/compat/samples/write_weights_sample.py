"""Writes the converted folder of the current format. Run it once, when the format changes; old samples stay."""

import sys
import tempfile
from pathlib import Path

import torch

from fabric_compat.weights import convert_hf_safetensors_multiprocess

HERE = Path(__file__).resolve().parent
SHAPES = {
    "model.embed_tokens.weight": (3, 4),
    "model.layers.0.self_attn.q_proj.weight": (4, 4),
    "model.layers.0.self_attn.k_proj.weight": (2, 4),
    "model.layers.0.self_attn.v_proj.weight": (2, 4),
    "model.layers.0.mlp.gate_proj.weight": (3, 4),
    "model.layers.0.mlp.up_proj.weight": (3, 4),
}
TENSORS = {key: 16.0 * at + torch.arange(a * b).view(a, b) for at, (key, (a, b)) in enumerate(SHAPES.items())}
CONFIG = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 4, "tie_word_embeddings": True}

if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parents[1]))
    from support.hf_folders import FUSE, write_folder

    with tempfile.TemporaryDirectory() as name:
        source, folder = write_folder(Path(name, "source"), TENSORS, CONFIG, 2), HERE / sys.argv[1]
        convert_hf_safetensors_multiprocess(source, folder / "converted", folder / "rules.toml", FUSE)
