"""The built-in rules, for Llama, Mistral and Qwen, and finding the rules that an argument stands for."""

from __future__ import annotations

import os

from fabric_compat.utils.suggest import suggest_choice
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights.files.text import format_value

_QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]

MINDFORMERS = WeightRules(
    name="mindformers",
    rename={
        "embed_tokens.weight": "tok_embeddings.embedding_weight",
        "self_attn.q_proj": "attention.wq",
        "self_attn.k_proj": "attention.wk",
        "self_attn.v_proj": "attention.wv",
        "self_attn.o_proj": "attention.wo",
        "self_attn.q_norm": "attention.q_norm",
        "self_attn.k_norm": "attention.k_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "model.norm": "model.norm_out",
        "lm_head": "lm_head",
        "output": "lm_head",
    },
    fuse=[
        {"parts": _QKV, "into": "attention.w_qkv", "order": "grouped", "optional": True},
        {
            "parts": ["mlp.gate_proj", "mlp.up_proj"],
            "into": "feed_forward.w_gate_hidden",
            "order": "interleaved",
            "optional": True,
        },
    ],
)

LITGPT = WeightRules(
    name="litgpt",
    rename={
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "self_attn.o_proj": "attn.proj",
        "self_attn.q_norm": "attn.norm_q",
        "self_attn.k_norm": "attn.norm_k",
        "mlp.gate_proj": "mlp.fc_1",
        "mlp.up_proj": "mlp.fc_2",
        "mlp.down_proj": "mlp.proj",
        "input_layernorm": "norm_1",
        "post_attention_layernorm": "norm_2",
        "model.norm": "transformer.ln_f",
        "lm_head": "lm_head",
    },
    fuse=[{"parts": _QKV, "into": "attn.qkv", "order": "flat"}],
    write_tied_head=True,
)

# The values of `model_type` in the configs of the models that both cover.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SCHEMES = {scheme.name: scheme for scheme in (MINDFORMERS, LITGPT)}


def resolve_rules(model: object) -> WeightRules:
    given = getattr(model, "weight_rules", model)
    if isinstance(given, WeightRules):
        return given
    if isinstance(given, str) and given.lower() in SCHEMES:
        return SCHEMES[given.lower()]
    if isinstance(given, os.PathLike):
        return WeightRules.from_toml(given)
    if isinstance(given, str) and (given.lower().endswith(".toml") or os.path.isfile(given)):
        return WeightRules.from_toml(given)
    if isinstance(given, str):
        raise ValueError(
            f"There are no rules called {format_value(given)}, and no such file. {suggest_choice(given, SCHEMES)}"
        )
    raise ValueError(
        f"{format_value(given)} does not say how to convert. Pass {' or '.join(map(repr, SCHEMES))}, a WeightRules, "
        "a TOML file, or a model class with one of these as its `weight_rules`."
    )
