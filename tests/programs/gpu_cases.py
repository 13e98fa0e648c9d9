"""Old GPU programs on one card. Each result is a key of the RESULT line."""

import json

import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import NativeMixedPrecisionPlugin

from oracle import PlainTorch, adam, distance, initial_weights, net_with, train

START = initial_weights()


def clipped_training(lite):
    net = net_with(START)
    model, optimizer = lite.setup(net, adam(net))
    scaler = getattr(getattr(lite, "_precision_plugin", None), "scaler", None)
    dtypes = set()
    net.last.register_forward_hook(lambda layer, inputs, output: dtypes.add(str(output.dtype)))

    def clip():
        if scaler is not None:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    weights = {name: tensor.cpu() for name, tensor in train(lite, model, optimizer, before_step=clip).items()}
    backend = torch.distributed.get_backend() if torch.distributed.is_initialized() else None
    facts = {"device": str(lite.device), "dtypes": sorted(dtypes), "scale": scaler and scaler.get_scale()}
    return weights, {**facts, "backend": backend}


class Runner(LightningLite):
    run = clipped_training


def own_scaler():
    return NativeMixedPrecisionPlugin(16, "cuda", torch.cuda.amp.GradScaler(init_scale=64.0))


# The fork comes first, while this process has no CUDA context, and `ddp` last, since its process group stays.
FORMS = {
    "fork": lambda: {"gpus": 1, "strategy": "ddp_fork"},
    "gpus=1": lambda: {"gpus": 1},
    "gpus=[0]": lambda: {"gpus": [0]},
    "gpus='0,'": lambda: {"gpus": "0,"},
    "gpus=-1": lambda: {"gpus": -1},
    "gpu": lambda: {"accelerator": "gpu", "devices": 1},
    "no accelerator": dict,
    "dp": lambda: {"gpus": 1, "strategy": "dp"},
    "fp16": lambda: {"gpus": 1, "precision": 16},
    "own scaler": lambda: {"gpus": 1, "plugins": own_scaler()},
    "bf16": lambda: {"gpus": 1, "precision": "bf16"},
    "spawn": lambda: {"gpus": 1, "strategy": "ddp_spawn"},
    "ddp": lambda: {"gpus": 1, "strategy": "ddp"},
}

if __name__ == "__main__":
    Runner(gpus=1, precision=16, strategy="ddp_fork")
    results = {"context before launch": torch.cuda.is_initialized()}
    outcomes = {name: Runner(**keywords()).run() for name, keywords in FORMS.items()}
    expected, _ = clipped_training(PlainTorch())
    results |= {name: {"error": distance(weights, expected), **facts} for name, (weights, facts) in outcomes.items()}
    print("RESULT", json.dumps(results))
