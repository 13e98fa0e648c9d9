# lightning: 1.5.10
"""A ClusterEnvironment in 1.5's spelling, given to DDPPlugin by position; ddp reseeds on entering run()."""

import json
import os
import random
import socket

import numpy as np
import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import DDPPlugin
from pytorch_lightning.plugins.environments import ClusterEnvironment


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Workstation(ClusterEnvironment):
    def __init__(self):
        self.size, self.rank = 1, 0
        if "WORKSTATION_PORT" not in os.environ:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                os.environ["WORKSTATION_PORT"] = str(probe.getsockname()[1])

    @property
    def creates_processes_externally(self):
        return "LOCAL_RANK" in os.environ

    def master_address(self):
        return "127.0.0.1"

    def master_port(self):
        return int(os.environ["WORKSTATION_PORT"])

    def world_size(self):
        return self.size

    def set_world_size(self, size):
        self.size = size

    def global_rank(self):
        return self.rank

    def set_global_rank(self, rank):
        self.rank = rank

    def local_rank(self):
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self):
        return 0


class Lite(LightningLite):
    def run(self):
        return {
            "draws": self.all_gather(torch.tensor(draws())).tolist(),
            "ranks": self.all_gather(torch.tensor([self.global_rank, self.local_rank, self.node_rank])).tolist(),
            "own_port_used": os.environ["MASTER_PORT"] == os.environ["WORKSTATION_PORT"],
        }


if __name__ == "__main__":
    Lite.seed_everything(10)
    before = draws()
    environment = Workstation()
    lite = Lite(accelerator="cpu", devices=2, strategy=DDPPlugin([torch.device("cpu")] * 2, None, environment))
    result = lite.run()
    lite.print("RESULT", json.dumps({**result, "before": before, "size_seen_by_environment": environment.size}))
