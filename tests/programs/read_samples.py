"""Open every sample under the folder in argv[1] through the old import path, and say how far each output is off."""

import json
import sys
from pathlib import Path

import torch
from pytorch_lightning.lite import LightningLite
from torch import nn


class Reader(LightningLite):
    def distance(self, saved):
        model = saved.get("wrapper")
        if model is None:
            model = self.setup(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 1))).eval()
            model.load_state_dict(saved["model"])
        return (model(saved["input"]) - saved["output"]).abs().max().item()

    def attempt(self, read, path):
        try:
            return self.distance(read(path))
        except Exception as error:
            return repr(error)

    def run(self, folder):
        readers = {
            "load": self.load,
            "torch.load": torch.load,
            "torch.load of anything": lambda path: torch.load(path, weights_only=False),
        }
        return {
            path.relative_to(folder).as_posix(): {name: self.attempt(read, path) for name, read in readers.items()}
            for path in folder.glob("*/*.pt")
        }


print("RESULT", json.dumps(Reader().run(Path(sys.argv[1]))))
