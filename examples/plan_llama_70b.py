"""What each of 64 ranks would hold of a 70-billion-parameter Llama. It runs in one process, and loads no weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config)

layouts = LayoutMap(DeviceMesh((8, 8), ["data", "model"]))
layouts[r"(q|k|v|gate|up)_proj\.weight"] = ("model", "data")
layouts[r"(q|k|v|gate|up)_proj/output"] = (None, "model")
layouts[r"(o|down)_proj\.weight"] = ("data", "model")
layouts["embed_tokens|lm_head"] = ("model", "data")
ModelParallel(layout_map=layouts, batch_dim_name="data").dry_run(model)
