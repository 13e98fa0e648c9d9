"""Fine-tune a tiny transformers model from loading to export, beside plain torch. For use on ranks."""

import copy
import warnings

import torch
from safetensors.torch import load_file

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.weights import export_hf_safetensors
from oracle import distance
from tiny_architectures import get_auto_class, make_batch, save_tiny

STEPS = 3


def make_optimizer(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.SGD(weights, 0.05, momentum=0.5, weight_decay=0.01)


def train(lite, name, model, optimizer, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        lite.backward(model(**make_batch(name, step, lite.data_rank, lite.device)).loss)
        optimizer.step()


def train_plainly(name, model, shards):
    optimizer = make_optimizer(model.train())
    for step in range(STEPS):
        optimizer.zero_grad()
        for shard in range(shards):
            (model(**make_batch(name, step, shard)).loss / shards).backward()
        optimizer.step()
    return model


def write_source(lite, name, folder, **changes):
    if lite.is_global_zero:
        save_tiny(name, folder / "source", **changes)
    lite.barrier()
    return folder / "source"


def measure_round_trip(lite, name, folder, options=None):
    """Load, train, resume and export. Return how far `from_pretrained` then is from one process."""
    source, auto_class = write_source(lite, name, folder), get_auto_class(name)
    for steps in (range(STEPS - 1), range(STEPS - 1, STEPS)):
        prepared = lite.setup_pretrained(auto_class, source, optimizer=make_optimizer, **options or {})
        checkpoint = Checkpoint(folder / "checkpoints")
        state = checkpoint.restore_or_initialize(dict(zip(("model", "optimizer"), prepared, strict=True)))
        train(lite, name, *prepared, steps)
        checkpoint.save(state)
    weights, error = state["model"].state_dict(), 0
    if lite.is_global_zero:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            tuned = export_hf_safetensors(source, folder / "tuned", weights=weights)
        assert load_file(tuned / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
        actual, report = auto_class.from_pretrained(tuned, output_loading_info=True)
        assert not any(report.values()), report
        start = auto_class.from_pretrained(source)
        # `from_pretrained` thaws some fixed tables of positions, which the constructor freezes.
        for weight, own in zip(start.parameters(), state["model"].parameters(), strict=True):
            weight.requires_grad_(own.requires_grad)
        expected = train_plainly(name, copy.deepcopy(start), lite.data_world_size).state_dict()
        assert distance(start.state_dict(), expected) > 1e-3
        error = distance(actual.state_dict(), expected)
    return lite.broadcast(error)
