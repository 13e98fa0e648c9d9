# lightning: 1.5.10
"""An Accelerator carries the precision and the strategy, and the strategy carries a TorchCheckpointIO subclass."""

import argparse
import json
import os

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import NativeMixedPrecisionPlugin, PrecisionPlugin, SingleDevicePlugin, TorchCheckpointIO
from torch import nn


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


class VersionedIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({"format": 2, **checkpoint}, path + ".v2", storage_options)

    def load_checkpoint(self, path, map_location="cpu"):
        return super().load_checkpoint(path + ".v2", map_location=map_location)


class Lite(LightningLite):
    def run(self, folder):
        net = Probe()
        output = self.setup(net)(torch.ones(1, 2))
        path = os.path.join(folder, "last.pt")
        self.save({"args": argparse.Namespace(lr=0.5)}, path)
        checkpoint = self.load(path)
        return {
            "inside": net.seen,
            "output": str(output.dtype),
            "files": os.listdir(folder),
            "keys": list(checkpoint),
            "lr": checkpoint["args"].lr,
            "precision": self._precision_plugin.precision,
            "scaler": getattr(self._precision_plugin, "scaler", "absent"),
            "private": [hasattr(self, name) for name in ("_strategy", "_accelerator", "_accelerator_connector")],
        }


if __name__ == "__main__":
    cpu = torch.device("cpu")
    by_position = CPUAccelerator(NativeMixedPrecisionPlugin("bf16", "cpu"), SingleDevicePlugin(cpu, VersionedIO()))
    by_keyword = CPUAccelerator(precision_plugin=PrecisionPlugin(), training_type_plugin=SingleDevicePlugin(cpu))
    result = {
        "by_position": Lite(accelerator=by_position).run("first"),
        "by_keyword": Lite(accelerator=by_keyword).run("second"),
        "io_in_plugins": Lite(precision="bf16", plugins=VersionedIO()).run("third"),
    }
    print("RESULT", json.dumps(result))
