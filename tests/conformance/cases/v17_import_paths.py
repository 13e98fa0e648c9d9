# lightning: 1.7.7
"""The 1.7 import paths resolve, and strategy objects take their arguments by position."""

import importlib
import json

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import NativeMixedPrecisionPlugin, SingleDevicePlugin, TorchCheckpointIO
from pytorch_lightning.strategies import DDPSpawnStrategy, DDPStrategy, ParallelStrategy, SingleDeviceStrategy, Strategy
from torch import nn

NAMES = {
    "accelerators": "Accelerator CPUAccelerator CUDAAccelerator GPUAccelerator MPSAccelerator TPUAccelerator",
    "loggers": "LightningLoggerBase LoggerCollection",
    "plugins": "AsyncCheckpointIO DDPPlugin DDPSpawnPlugin DeepSpeedPlugin PLUGIN_INPUT",
    "plugins.environments": "XLAEnvironment",
    "plugins.precision.deepspeed": "DeepSpeedPrecisionPlugin",
    "strategies": """Strategy ParallelStrategy DDPStrategy DDPSpawnStrategy DataParallelStrategy DeepSpeedStrategy
        SingleDeviceStrategy SingleTPUStrategy TPUSpawnStrategy DDPShardedStrategy DDPSpawnShardedStrategy
        DDPFullyShardedStrategy DDPFullyShardedNativeStrategy""",
    "strategies.ddp": "DDPStrategy",
    "strategies.ddp_spawn": "DDPSpawnStrategy",
    "strategies.deepspeed": "DeepSpeedStrategy",
    "strategies.dp": "DataParallelStrategy",
    "strategies.fully_sharded": "DDPFullyShardedStrategy",
    "strategies.fully_sharded_native": "DDPFullyShardedNativeStrategy",
    "strategies.sharded": "DDPShardedStrategy",
    "strategies.sharded_spawn": "DDPSpawnShardedStrategy",
    "strategies.single_device": "SingleDeviceStrategy",
    "strategies.single_tpu": "SingleTPUStrategy",
    "strategies.tpu_spawn": "TPUSpawnStrategy",
    "utilities.rank_zero": "rank_zero_only rank_zero_info rank_zero_warn",
    "utilities.seed": "seed_everything reset_seed pl_worker_init_function isolate_rng",
}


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


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


class CountingIO(TorchCheckpointIO):
    saves = 0

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saves += 1
        super().save_checkpoint(checkpoint, path, storage_options)


class Lite(LightningLite):
    def run(self):
        net = Probe()
        output = self.setup(net)(torch.ones(1, 2))
        self.save({"step": 1}, "out/last.pt")
        return {"inside": net.seen, "output": str(output.dtype), "loaded": self.load("out/last.pt")}


if __name__ == "__main__":
    io = CountingIO()
    strategy = SingleDeviceStrategy("cpu", CPUAccelerator(), io, NativeMixedPrecisionPlugin("bf16", "cpu"))
    result = {
        "missing": missing(),
        "positional": Lite(strategy=strategy).run(),
        "saves": io.saves,
        "deprecated_plugin": Lite(strategy=SingleDevicePlugin(torch.device("cpu"))).run(),
        "parallel": [isinstance(s, ParallelStrategy) for s in (DDPStrategy(), DDPSpawnStrategy(), strategy)],
        "strategies": [isinstance(s, Strategy) for s in (DDPStrategy(), DDPSpawnStrategy(), strategy)],
    }
    print("RESULT", json.dumps(result))
