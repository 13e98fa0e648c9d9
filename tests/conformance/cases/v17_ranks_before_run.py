# lightning: 1.7.7
"""What a program learns about its job before run(): from its flags, and from SLURM, torchrun and Kubeflow."""

import json
import os
from unittest import mock

import torch
from pytorch_lightning.lite import LightningLite
from torch import nn

SLURM = {
    "SLURM_NTASKS": "4",
    "SLURM_NTASKS_PER_NODE": "2",
    "SLURM_JOB_NAME": "train",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
    "SLURM_NODELIST": "127.0.0.1",
}
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "train",
    "WORLD_SIZE": "4",
    "LOCAL_WORLD_SIZE": "2",
    "RANK": "2",
    "LOCAL_RANK": "0",
    "GROUP_RANK": "1",
}
KUBEFLOW = {"KUBERNETES_PORT": "tcp://127.0.0.1:443", "MASTER_PORT": "23456", "WORLD_SIZE": "4", "RANK": "3"}


class Lite(LightningLite):
    def run(self):
        loss = self.setup(nn.MSELoss())
        return loss(torch.ones(2, dtype=torch.float64), torch.zeros(2)).item()


def place(variables, **flags):
    with mock.patch.dict(os.environ, variables):
        lite = Lite(**flags)
        return {"world_size": lite.world_size, "ranks": [lite.global_rank, lite.local_rank, lite.node_rank]}


if __name__ == "__main__":
    two_by_two = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "num_nodes": 2}
    result = {
        "model_without_parameters": Lite().run(),
        "devices_alone": place({}, devices=2),
        "no_gpus": [place({}, devices=2, gpus=gpus)["world_size"] for gpus in (None, 0, [], "0")],
        "dp_on_cpu": place({}, accelerator="cpu", strategy="dp", devices=2),
        "second_node": place({"NODE_RANK": "1"}, **two_by_two),
        "slurm": place(SLURM, **two_by_two),
        "torchrun": place(TORCHRUN, **two_by_two),
        "torchrun_inside_slurm": place({**SLURM, **TORCHRUN}, **two_by_two),
        "kubeflow": place(KUBEFLOW, accelerator="cpu", strategy="ddp", devices=1, num_nodes=4),
    }
    print("RESULT", json.dumps(result))
