"""Unmodified models, rules for them, and a training loop that runs under Lite and under plain torch alike."""

import torch
from torch import nn

from oracle import BATCH, STEPS

VOCABULARY = 37
COLUMNS, ROWS = ("model", None), (None, "model")


class MLP(nn.Module):
    """Its 7 inputs and 3 outputs do not divide by any number of ranks."""

    def __init__(self, between=None):
        super().__init__()
        self.up_proj, self.down_proj, self.head = nn.Linear(7, 16), nn.Linear(16, 8), nn.Linear(8, 3)
        self.between, self.scale = between or nn.ReLU(inplace=True), nn.Parameter(torch.linspace(1, 2, 8))

    def forward(self, x):
        return self.head(self.down_proj(self.between(self.up_proj(x))) * self.scale)


def encoder():
    """Its attention reads the weights of `out_proj` without calling it."""
    layers = [nn.TransformerEncoderLayer(8, 4, 16, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(VOCABULARY, 8, padding_idx=20), *layers, nn.Linear(8, VOCABULARY))


def from_transformers(family, **options):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 8}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"num_key_value_heads": 4, "intermediate_size": 48, "head_dim": 4, "tie_word_embeddings": True}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | tokens | options)
    )


def build(kind, seed=0, **options):
    torch.manual_seed(seed)
    return {"mlp": MLP, "encoder": encoder}.get(kind, lambda **_: from_transformers(kind, **options))(**options)


RULES = {
    "mlp": {r"up_proj\.weight": COLUMNS, r"down_proj\.weight": ROWS, r"head\.weight": COLUMNS, "scale": ("model",)},
    "encoder": {
        "0.weight$": COLUMNS,
        r"(in_proj_|linear1\.)weight": COLUMNS,
        r"(out_proj|linear2)\.weight": ROWS,
        "linear1/output": ("data", None, "model"),
    },
    "gpt2": {
        r"(c_attn|c_fc)\.weight": ROWS,
        r"c_proj\.weight": COLUMNS,
        "c_fc/output": ("data", None, "model"),
        "wte": COLUMNS,
        "wpe": ROWS,
    },
}


def batch(kind, step, shard=(0, 1)):
    """A data shard's part of the global batch, with targets for both losses."""
    generator = torch.Generator().manual_seed(step)
    if kind == "mlp":
        x, outputs = torch.randn(BATCH, 7, generator=generator), (BATCH, 3)
    else:
        x, outputs = torch.randint(VOCABULARY, (BATCH, 5), generator=generator), (BATCH, 5, VOCABULARY)
    y = 3 * torch.randn(outputs, generator=generator)
    return x[shard[0] :: shard[1]], y[shard[0] :: shard[1]]


def loss_of(model, x, y, loss="mse"):
    output = model(x)
    output = getattr(output, "logits", output)
    assert type(output) is torch.Tensor
    if loss == "mse":
        return nn.functional.mse_loss(output, y.to(output))
    return nn.functional.cross_entropy(output.flatten(0, -2), y.argmax(-1).flatten().to(output.device))


def adam(model, **options):
    """With the usual tiny eps, Adam would hide a gradient of the wrong scale."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)


def shard_of(lite):
    arguments = getattr(getattr(lite, "strategy", None), "distributed_sampler_kwargs", None)
    return (arguments["rank"], arguments["num_replicas"]) if arguments else (0, 1)


def train(lite, model, optimizer, kind, loss="mse", steps=range(STEPS), max_norm=0.1, after_step=lambda: None):
    """Returns the weights, with the norm of the gradients at each step among them."""
    norms = {}
    for step in steps:
        optimizer.zero_grad()
        x, y = batch(kind, step, shard_of(lite))
        lite.backward(loss_of(model, x.to(lite.device), y, loss))
        if max_norm is not None:
            norm = lite.clip_gradients(model, optimizer, max_norm=max_norm)
            assert norm > max_norm
            norms[f"norm {step}"] = norm.log() / 10
        optimizer.step()
        after_step()
    return {**model.state_dict(), **norms}
