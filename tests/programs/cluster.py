"""An old program for several machines: `cluster.py DEVICES NODES [STRATEGY]`. Rank 0 prints who took part."""

import json
import sys

import torch
from pytorch_lightning.lite import LightningLite

from oracle import distance, initial_weights, trained_weights

# Made before run(), inside which ZeRO 3 partitions every new model.
START, EXPECTED = initial_weights(), trained_weights()


class Program(LightningLite):
    def run(self):
        error = distance(trained_weights(self, START), EXPECTED)
        places = self.all_gather(torch.tensor([self.node_rank, self.local_rank]))
        worst = self.all_gather(torch.tensor(error)).max().item()
        if self.is_global_zero:
            print("RESULT", json.dumps({"error": worst, "places": places.tolist()}), flush=True)


if __name__ == "__main__":
    strategy = sys.argv[3] if len(sys.argv) > 3 else "ddp"
    Program(accelerator="cpu", strategy=strategy, devices=int(sys.argv[1]), num_nodes=int(sys.argv[2])).run()
