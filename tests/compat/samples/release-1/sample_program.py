"""The user's program behind the samples in this folder. The pickles name its classes, so it keeps this module name.

It uses public names only, and so runs on the release that wrote the samples and on every later one.
"""

import argparse
import collections
import contextlib
import datetime
import json
import os
import pathlib
import random
import re
import sys
from unittest import mock

import lightning_fabric
import numpy as np
import torch
import torchmetrics
from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch import LightningModule
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from fabric_compat import Lite, legacy
from fabric_compat.checkpoint import Checkpoint, CheckpointInfo, MultihostCheckpoint
from fabric_compat.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel, TensorLayout
from fabric_compat.metrics import Metric
from fabric_compat.translate import translate
from fabric_compat.weights import WeightRules, convert_hf_safetensors_multiprocess

INPUT = torch.tensor([[1.0, 2.0]])
OUTPUT = torch.tensor([[3.5]])


def make_layer():
    """Return a layer that maps `INPUT` to `OUTPUT` exactly, at any precision."""
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.tensor([0.5])})
    return layer


class Program(Lite):
    def run(self):
        """Take one step, and return the new bias, which is -0.5."""
        layer = make_layer()
        model, optimizer = self.setup(layer, torch.optim.SGD(layer.parameters(), lr=1.0))
        self.backward(model(INPUT).sum())
        optimizer.step()
        return layer.bias.item()


class Task(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = make_layer()

    def forward(self, batch):
        return self.layer(batch)


class DoublingPrecision(lightning_fabric.plugins.Precision):
    """A plugin that derives from the other copy of Fabric."""

    def convert_output(self, data):
        return 2 * data


class WrappingIO(CheckpointIO):
    """Passes its work to another plugin, as `AsyncCheckpointIO` does."""

    def __init__(self):
        self._checkpoint_io = None

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self._checkpoint_io.save_checkpoint(checkpoint, path)

    def load_checkpoint(self, path, map_location=None):
        return self._checkpoint_io.load_checkpoint(path)

    def remove_checkpoint(self, path):
        os.remove(path)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Total(Metric):
    def __init__(self):
        super().__init__(compute_on_step=False)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total


# Objects that users pickle.


def make_model_parallel():
    layouts = LayoutMap(DeviceMesh((2,), ["data"], ["cpu:0", "cpu:1"]))
    layouts["weight"] = (None, "data")
    return ModelParallel(layout_map=layouts, allow_unused_rules=True)


def make_model(**arguments):
    return Program("cpu", **arguments).setup(make_layer())


def make_lightning_module(release):
    lite, task = Program("cpu", release=release), Task()
    lite.setup(task, torch.optim.SGD(task.parameters(), lr=0.25))
    return task


def make_lite_in_slurm():
    variables = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    with mock.patch.dict(os.environ, variables):
        return Program("cpu", "ddp", 2, release="2")


def make_loader(release, **options):
    """Return rank 0's half of a loader, after one epoch."""
    with mock.patch.dict(os.environ, PL_GLOBAL_SEED="3", PL_SEED_WORKERS="1"):
        loader = Program("cpu", "ddp", 2, release=release).setup_dataloaders(DataLoader(range(8), 2, **options))
    list(loader)
    return loader


def make_metrics():
    collection = torchmetrics.MetricCollection({"max": torchmetrics.MaxMetric(), "all": torchmetrics.CatMetric()})
    metrics = Program("cpu", release="1.9").setup_metrics(torchmetrics.MeanMetric(), collection, Total())
    for metric in metrics:
        metric.update(torch.tensor([1.0, 2.0]))
    return metrics


def make_error():
    try:
        Program("abacus", release="default")
    except ValueError as error:
        return error
    raise AssertionError("The unknown accelerator was accepted.")


def make_rules():
    fusion = {"parts": ["q_proj", "k_proj", "v_proj"], "into": "qkv", "order": "grouped", "optional": True}
    return WeightRules({"model.embed_tokens": "embedding", "lm_head": "head"}, [fusion], write_tied_head=True, name="a")


def make_legacy_objects():
    return [
        legacy.DDPPlugin(find_unused_parameters=True),
        legacy.NativeMixedPrecisionPlugin("bf16", "cpu"),
        legacy.CPUAccelerator(),
    ]


def make_distributions():
    parallel = make_model_parallel()
    mesh = parallel.device_mesh
    return [parallel, DataParallel(mesh), TensorLayout(["data", None], mesh), parallel.dry_run(make_layer())]


def make_checkpoint_objects():
    """The folders are in memory, because these objects hold their paths."""
    return [
        Checkpoint("memory://samples/run", max_to_keep=2, checkpoint_name="step", keep_best=1, best_mode="max"),
        MultihostCheckpoint("memory://samples/hosts", host_id=0, num_hosts=1),
    ]


BUILDERS = {
    "model-custom-precision": lambda: make_model(release="1.9", plugins=[DoublingPrecision()]),
    "lite-1.6": lambda: Program("cpu", precision="bf16", release="1.6", prefetch=True),
    "lite-1.9": lambda: Program("cpu", precision=64, release="1.9"),
    "lite-2": lambda: Program("cpu", release="2"),
    "lite-sharded": lambda: Program("cpu", "ddp_sharded", 2, release="1.8"),
    "lite-fsdp": lambda: Program("cpu", "fsdp", 2, release="1.9"),
    "lite-mesh": lambda: Program("cpu", make_model_parallel(), 2, release="2"),
    "lite-replicated": lambda: Program("cpu", DataParallel(), 2, release="2"),
    "lite-slurm": make_lite_in_slurm,
    "strategy-1.6": lambda: Program("cpu", precision="bf16", release="1.6")._strategy,
    "lightning-module-1.9": lambda: make_lightning_module("1.9"),
    "lightning-module-2": lambda: make_lightning_module("2"),
    "loader-default": lambda: make_loader("default", shuffle=True),
    "loader-1.8": lambda: make_loader("1.8", sampler=[7, 6, 5, 4, 3, 2, 1, 0]),
    "metrics": make_metrics,
    "error": make_error,
    "legacy-objects": make_legacy_objects,
    "distributions": make_distributions,
    "weight-rules": make_rules,
    "checkpoint-info": lambda: CheckpointInfo("run/ckpt", 3),
    "checkpoint-objects": make_checkpoint_objects,
    "translation": lambda: translate("cpu", legacy.DDPPlugin(find_unused_parameters=True), 2, release="1.5"),
}


# Folders that users keep.


def make_plain_values():
    """Return a value of each type that a checkpoint has a tag for."""
    return {
        "size": torch.Size([2, 3]),
        "tuple": (1, "a"),
        "set": {1},
        "frozenset": frozenset({2}),
        "counter": collections.Counter(a=2),
        "ordered": collections.OrderedDict(b=1, a=2),
        "dict": {1: None, (2, 3): [True]},
        "bytes": b"\x00\xff",
        "complex": 1 + 2j,
        "path": pathlib.Path("data/train"),
        "datetime": datetime.datetime(2020, 1, 2, 3, 4, 5),
        "date": datetime.date(2020, 1, 2),
        "timedelta": datetime.timedelta(1, 2, 3),
        "device": torch.device("cpu"),
        "dtype": torch.bfloat16,
        "namespace": argparse.Namespace(rate=0.5),
        "deque": collections.deque([1, 2], maxlen=3),
        "strings": np.array(["a", "bc"]),
        "tensor": torch.tensor([1.0, 2.0]),
        "sparse": torch.eye(2).to_sparse(),
        "array": np.arange(3, dtype=np.int32),
        "scalar": np.float32(1.5),
    }


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.25), nn.Linear(3, 1))
        self.score = torchmetrics.SumMetric()

    def forward(self, batch):
        output = self.layers(batch)
        self.score.update(output.detach())
        return output


class Training(Lite, release="1.9"):
    def run(self, folder, seed, resume=False):
        """Train for 14 steps and return the results. Step 8, in the second epoch, is saved or resumed from."""
        self.seed_everything(seed, verbose=False)
        net = Scored()
        model, optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        # The two generators are stored under their depth: that of the loader, and that of the sampler inside it.
        sampler = WeightedRandomSampler([1.0] * 12, 12, generator=torch.Generator().manual_seed(seed))
        loader = DataLoader(Noisy(), 2, sampler=sampler, generator=torch.Generator().manual_seed(seed + 1))
        loader = self.setup_dataloaders(loader)
        metrics = self.setup_metrics(torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric()}))
        side = {"data": loader, "noise": random.Random(seed), "history": []}
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "metrics": metrics, "step": 0}
        checkpoint = Checkpoint(folder, side)
        if resume:
            state = checkpoint.restore(state)
        while True:
            for batch in loader:
                optimizer.zero_grad()
                losses = (model(batch) - side["noise"].random()).square()
                self.backward(losses.mean())
                optimizer.step()
                scheduler.step()
                metrics.update(losses.detach())
                side["history"].append(batch[:, 0].tolist())
                state["step"] += 1
                if state["step"] == 8:
                    checkpoint.save(state, metric=0.5)
                if state["step"] == 14:
                    return [net.state_dict(), net.score.compute(), metrics.compute(), side["history"]]


def read_with_workers(folder, seed, resume=False):
    """Return the batches that follow the third, at which the loader is saved or resumed."""
    Lite.seed_everything(seed, workers=False, verbose=False)
    loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=2, multiprocessing_context="fork")
    checkpoint = Checkpoint(folder, {"data": loader})
    if resume:
        checkpoint.restore({})
        return list(loader)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    checkpoint.save({})
    return list(batches)


def save_on_two_hosts(base):
    """Leave two checkpoints with the number 3 that belong to different runs, so that both hosts resume from 2."""
    for host, count in enumerate((3, 2)):
        checkpoint = MultihostCheckpoint(base, host_id=host, num_hosts=2, max_to_keep=2)
        for step in range(1, count + 1):
            checkpoint.save({"step": step})
    checkpoint.restore({"step": 0})
    checkpoint.save({"step": 3})


class MeshTraining(Lite, release="2"):
    def run(self, folder):
        """Save a sharded weight, a metric that holds rows and a metric that has refused an update."""
        model = self.setup(make_layer())
        loader = self.setup_dataloaders(DataLoader(torch.arange(5.0), 2))
        rows, refusing = self.setup_metrics(torchmetrics.CatMetric(), torchmetrics.SumMetric())
        for batch in loader:
            rows.update(batch)
            with contextlib.suppress(RuntimeError, ValueError):
                refusing.update(torch.ones(7))
        Checkpoint(folder).save({"model": model, "rows": rows, "refusing": refusing})


def list_stored_keys(folder):
    """Return the path of every key and type tag in the JSON files of the checkpoints under `folder`."""
    files = {
        file: re.sub("/[0-9a-f]{32}/", "/", file.relative_to(folder).as_posix()) for file in folder.rglob("*.json")
    }
    return {key for file, name in files.items() for key in walk_keys(json.loads(file.read_text()), name)}


def walk_keys(data, path):
    yield path
    if isinstance(data, list):
        for item in data:
            yield from walk_keys(item, f"{path}[]")
    elif isinstance(data, dict):
        is_mapping = data.get("type") in ("dict", "ordered", "counter")
        for key, value in data.items():
            if key in ("type", "kind", "key"):
                yield f"{path}.{key}={value}"
            elif is_mapping and key == "value":
                # torch chooses the keys of a parameter group and of a scheduler, apart from the scheduler's `class`.
                is_torchs = path.endswith(("/param_groups[]", "/scheduler"))
                for name, item in value:
                    if name == "class" or not is_torchs:
                        yield from walk_keys(item, f"{path}/{name}")
            else:
                yield from walk_keys(value, f"{path}.{key}")


HF_SHAPES = {"model.embed_tokens": (3, 4), "model.q_proj": (4, 4), "model.k_proj": (2, 4), "model.v_proj": (2, 4)}
HF_WEIGHTS = {
    f"{name}.weight": 16.0 * index + torch.arange(rows * columns).view(rows, columns)
    for index, (name, (rows, columns)) in enumerate(HF_SHAPES.items())
}


def convert_weights(source, destination):
    """Write a Hugging Face folder to `source`, and convert it with a value for every field of the manifest."""
    source.mkdir()
    file = "model-00001-of-00001.safetensors"
    save_file(HF_WEIGHTS, source / file, {"format": "pt"})
    index = {"metadata": {"total_size": 176}, "weight_map": dict.fromkeys(HF_WEIGHTS, file)}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 4, "head_dim": 1}
    (source / "config.json").write_text(json.dumps({**heads, "tie_word_embeddings": True}))
    convert_hf_safetensors_multiprocess(source, destination, make_rules(), {"qkv_concat": True})


if __name__ == "__main__":
    MeshTraining("cpu", make_model_parallel(), 2).run(sys.argv[1])
