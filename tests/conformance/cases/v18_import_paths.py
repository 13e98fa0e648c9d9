# lightning: 1.8.6
"""The lightning_lite package: its import paths, its own plugin classes and its private attributes."""

import importlib
import json

import lightning_lite
import torch
from lightning_lite.accelerators import CPUAccelerator
from lightning_lite.lite import LightningLite
from lightning_lite.plugins import DoublePrecision, NativeMixedPrecision, Precision
from lightning_lite.strategies import SingleDeviceStrategy
from lightning_lite.wrappers import _LiteModule
from pytorch_lightning.lite import LightningLite as TrainerLite
from torch import nn

NAMES = {
    "accelerators": "Accelerator CPUAccelerator CUDAAccelerator MPSAccelerator TPUAccelerator",
    "plugins": """Precision DoublePrecision NativeMixedPrecision DeepSpeedPrecision TPUPrecision TPUBf16Precision
        CheckpointIO TorchCheckpointIO XLACheckpointIO ClusterEnvironment""",
    "plugins.environments": """ClusterEnvironment LightningEnvironment SLURMEnvironment TorchElasticEnvironment
        KubeflowEnvironment LSFEnvironment XLAEnvironment""",
    "plugins.io": "CheckpointIO TorchCheckpointIO",
    "plugins.precision": "Precision DoublePrecision NativeMixedPrecision",
    "plugins.precision.native_amp": "NativeMixedPrecision",
    "strategies": """Strategy XLAStrategy ParallelStrategy DDPStrategy DDPSpawnStrategy DDPShardedStrategy
        DDPSpawnShardedStrategy DataParallelStrategy DeepSpeedStrategy SingleDeviceStrategy SingleTPUStrategy""",
    "strategies.ddp": "DDPStrategy",
    "strategies.ddp_spawn": "DDPSpawnStrategy",
    "strategies.deepspeed": "DeepSpeedStrategy",
    "utilities.apply_func": "move_data_to_device",
    "utilities.exceptions": "MisconfigurationException",
    "utilities.rank_zero": "rank_zero_only",
    "utilities.seed": "seed_everything reset_seed pl_worker_init_function",
    "wrappers": "_LiteModule _LiteOptimizer _LiteDataLoader",
}


def missing():
    absent = []
    for path, names in NAMES.items():
        try:
            module = importlib.import_module("lightning_lite." + path)
        except ImportError:
            absent.append(path)
        else:
            absent += [f"{path}.{name}" for name in names.split() if not hasattr(module, name)]
    return absent


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


class Lite(LightningLite):
    def run(self):
        net = Probe()
        model = self.setup(net)
        output = model(torch.ones(1, 2))
        return {
            "inside": net.seen,
            "weight": str(net.weight.dtype),
            "output": str(output.dtype),
            "wrapped": isinstance(model, _LiteModule),
            "root_device": str(self._strategy.root_device),
        }


if __name__ == "__main__":
    lite = Lite()
    result = {
        "missing": missing(),
        "seed": lightning_lite.seed_everything(4),
        "one_class": lightning_lite.LightningLite is LightningLite,
        "trainer_lite_is_a_lite": issubclass(TrainerLite, LightningLite),
        "private": [hasattr(lite, name) for name in ("_strategy", "_accelerator", "_precision", "_connector")],
        "plain": Lite(accelerator=CPUAccelerator(), plugins=Precision()).run(),
        "double": Lite(plugins=[DoublePrecision()]).run(),
        "mixed": Lite(strategy=SingleDeviceStrategy("cpu", None, None, NativeMixedPrecision("bf16", "cpu"))).run(),
        "flag_with_object": Lite(strategy=SingleDeviceStrategy("cpu"), precision=64).run(),
    }
    print("RESULT", json.dumps(result))
