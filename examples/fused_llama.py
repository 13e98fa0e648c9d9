"""A small Llama with fused attention and a fused MLP, under the names of the "mindformers" rules.

    model = FusedLlama.from_folder(folder)
    load_hf_weights(model, folder)

It also fits Mistral within its sliding window, Qwen2 and Qwen3. Attention and the MLP take their sizes from what their
first layer returns, so they still work when that is only some of the KV groups or of the gate and up pairs.
"""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def rotated(x, theta):
    """Rotary positions for `x` of (batch, heads, time, head_dim), with the halves paired as transformers pairs them."""
    time, size = x.shape[-2:]
    speeds = 1 / theta ** (torch.arange(0, size, 2, device=x.device, dtype=torch.float32) / size)
    angles = torch.arange(time, device=x.device, dtype=torch.float32)[:, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        groups = config.get("num_key_value_heads") or heads
        self.head_dim, self.queries_per_group = config.get("head_dim") or hidden // heads, heads // groups
        rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(f"This example has plain rotary positions only, not {kind!r}.")
        self.theta = rope.get("rope_theta", 10000.0)
        self.window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        bias, family = config.get("attention_bias", False), config.get("model_type")
        self.w_qkv = nn.Linear(hidden, (heads + 2 * groups) * self.head_dim, bias=bias or family == "qwen2")
        self.wo = nn.Linear(heads * self.head_dim, hidden, bias=bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.head_dim, config["rms_norm_eps"]) if family == "qwen3" else nn.Identity() for _ in "qk"
        )

    def forward(self, x):
        batch, time, _ = x.shape
        if self.window and time > self.window:
            raise ValueError(f"This example has no sliding window, so it takes at most {self.window} tokens.")
        groups = self.w_qkv(x).view(batch, time, -1, self.queries_per_group + 2, self.head_dim)
        q, k, v = (each.flatten(2, 3).transpose(1, 2) for each in groups.split([self.queries_per_group, 1, 1], 3))
        q, k = rotated(self.q_norm(q), self.theta), rotated(self.k_norm(k), self.theta)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, inner, bias = config["hidden_size"], config["intermediate_size"], config.get("mlp_bias", False)
        self.w_gate_hidden = nn.Linear(hidden, 2 * inner, bias=bias)
        self.w2 = nn.Linear(inner, hidden, bias=bias)

    def forward(self, x):
        gate, up = self.w_gate_hidden(x).unflatten(-1, (-1, 2)).unbind(-1)
        return self.w2(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention_norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.feed_forward = FeedForward(config)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Embedding(nn.Module):
    def __init__(self, tokens, size):
        super().__init__()
        self.embedding_weight = nn.Parameter(torch.empty(tokens, size))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.embedding_weight, std=0.02)

    def forward(self, tokens):
        return functional.embedding(tokens, self.embedding_weight)


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tok_embeddings = Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm_out = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.norm_out(x)


class FusedLlama(nn.Module):
    weight_rules = "mindformers"

    def __init__(self, config):
        super().__init__()
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.model.tok_embeddings.embedding_weight

    @classmethod
    def from_folder(cls, folder, **changes):
        """An untrained model for the folder's config.json. `num_hidden_layers=4` keeps only the first four layers."""
        return cls({**json.loads(Path(folder, "config.json").read_bytes()), **changes})

    def forward(self, tokens):
        """The logits for `tokens` of (batch, time)."""
        return self.lm_head(self.model(tokens))
