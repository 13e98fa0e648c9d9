# lightning: 1.5.10
"""The 1.5 import paths resolve, and the helpers that lived beside Lite still do their jobs."""

import importlib
import json
import random
from collections import namedtuple

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.lite.lite import LightningLite
from pytorch_lightning.plugins import PLUGIN_INPUT
from pytorch_lightning.utilities.apply_func import apply_to_collection, move_data_to_device
from pytorch_lightning.utilities.cloud_io import atomic_save, get_filesystem
from pytorch_lightning.utilities.cloud_io import load as pl_load
from pytorch_lightning.utilities.distributed import rank_zero_only
from pytorch_lightning.utilities.seed import pl_worker_init_function, reset_seed, seed_everything
from torch import nn
from torch.utils.data import DataLoader

NAMES = {
    "lite.wrappers": "_LiteModule _LiteOptimizer _LiteDataLoader",
    "accelerators": "Accelerator CPUAccelerator GPUAccelerator TPUAccelerator",
    "plugins": """TrainingTypePlugin ParallelPlugin DDPPlugin DDPSpawnPlugin DDP2Plugin DataParallelPlugin
        DeepSpeedPlugin SingleDevicePlugin SingleTPUPlugin TPUSpawnPlugin DDPShardedPlugin DDPSpawnShardedPlugin
        DDPFullyShardedPlugin PrecisionPlugin DoublePrecisionPlugin DeepSpeedPrecisionPlugin TPUPrecisionPlugin
        TPUBf16PrecisionPlugin NativeMixedPrecisionPlugin ApexMixedPrecisionPlugin ShardedNativeMixedPrecisionPlugin
        FullyShardedNativeMixedPrecisionPlugin CheckpointIO TorchCheckpointIO XLACheckpointIO ClusterEnvironment""",
    "plugins.training_type": "TrainingTypePlugin DDPPlugin DDPSpawnPlugin DeepSpeedPlugin SingleDevicePlugin",
    "plugins.training_type.ddp": "DDPPlugin",
    "plugins.training_type.ddp2": "DDP2Plugin",
    "plugins.training_type.ddp_spawn": "DDPSpawnPlugin",
    "plugins.training_type.deepspeed": "DeepSpeedPlugin",
    "plugins.training_type.dp": "DataParallelPlugin",
    "plugins.training_type.fully_sharded": "DDPFullyShardedPlugin",
    "plugins.training_type.parallel": "ParallelPlugin",
    "plugins.training_type.sharded": "DDPShardedPlugin",
    "plugins.training_type.sharded_spawn": "DDPSpawnShardedPlugin",
    "plugins.training_type.single_device": "SingleDevicePlugin",
    "plugins.training_type.single_tpu": "SingleTPUPlugin",
    "plugins.training_type.tpu_spawn": "TPUSpawnPlugin",
    "plugins.training_type.training_type_plugin": "TrainingTypePlugin",
    "plugins.precision": "PrecisionPlugin DoublePrecisionPlugin NativeMixedPrecisionPlugin",
    "plugins.precision.apex_amp": "ApexMixedPrecisionPlugin",
    "plugins.precision.deepspeed_precision": "DeepSpeedPrecisionPlugin",
    "plugins.precision.double": "DoublePrecisionPlugin",
    "plugins.precision.mixed": "MixedPrecisionPlugin",
    "plugins.precision.native_amp": "NativeMixedPrecisionPlugin",
    "plugins.precision.precision_plugin": "PrecisionPlugin",
    "plugins.precision.sharded_native_amp": "ShardedNativeMixedPrecisionPlugin",
    "plugins.precision.tpu": "TPUPrecisionPlugin",
    "plugins.precision.tpu_bf16": "TPUBf16PrecisionPlugin",
    "plugins.environments": """ClusterEnvironment LightningEnvironment SLURMEnvironment TorchElasticEnvironment
        KubeflowEnvironment LSFEnvironment""",
    "plugins.environments.cluster_environment": "ClusterEnvironment",
    "plugins.environments.kubeflow_environment": "KubeflowEnvironment",
    "plugins.environments.lightning_environment": "LightningEnvironment",
    "plugins.environments.lsf_environment": "LSFEnvironment",
    "plugins.environments.slurm_environment": "SLURMEnvironment",
    "plugins.environments.torchelastic_environment": "TorchElasticEnvironment",
    "plugins.io": "CheckpointIO TorchCheckpointIO XLACheckpointIO",
    "plugins.io.checkpoint_plugin": "CheckpointIO",
    "plugins.io.torch_plugin": "TorchCheckpointIO",
    "utilities": "rank_zero_only move_data_to_device",
}
Batch = namedtuple("Batch", "x name")


def missing():
    absent = []
    for path, names in NAMES.items():
        try:
            module = importlib.import_module("pytorch_lightning." + path)
        except ImportError:
            absent.append(path)
        else:
            absent += [f"{path}.{name}" for name in names.split() if not hasattr(module, name)]
    return absent


@rank_zero_only
def announce():
    return "rank zero"


class Lite(LightningLite):
    def __init__(self, plugins: PLUGIN_INPUT = None):
        super().__init__(plugins=plugins)

    def run(self):
        net = nn.Linear(2, 1)
        model, optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        loader = self.setup_dataloaders(DataLoader([1, 2]))
        return [
            isinstance(model, pl.lite.wrappers._LiteModule),
            isinstance(optimizer, pl.lite.wrappers._LiteOptimizer),
            isinstance(loader, pl.lite.wrappers._LiteDataLoader),
            isinstance(net, pl.lite.wrappers._LiteModule),
        ]


if __name__ == "__main__":
    result = {"wrappers": Lite().run(), "missing": missing(), "announce": announce()}
    seed_everything(5)
    first = np.random.randint(1000)
    reset_seed()
    result["reset_seed"] = [first, np.random.randint(1000)]
    pl_worker_init_function(1, rank=0)
    result["worker_streams"] = [np.random.randint(1000), random.randrange(1000), torch.randint(1000, ()).item()]
    batch = move_data_to_device(Batch(torch.ones(2), "a"), torch.device("cpu"))
    result["batch"] = apply_to_collection({"batch": batch}, torch.Tensor, lambda t: t.sum().item())
    atomic_save({"step": 3}, "state.pt")
    result["file"] = [get_filesystem("state.pt").exists("state.pt"), pl_load("state.pt", map_location="cpu")]
    print("RESULT", json.dumps(result))
