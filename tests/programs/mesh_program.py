"""`mesh_program.py HOW`: a program on a mesh of its own, as a user would start it, with a mistake or without."""

import json
import sys

import torch

from fabric_compat import Lite
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel, initialize, list_devices
from mesh_models import MLP, RULES, adam, batch, build, shard_of, train
from oracle import PlainTorch, distance


class Trainer(Lite):
    def run(self, how):
        net = build("mlp", self.global_rank) if how != "other_seed" else MLP(torch.nn.Dropout())
        model, optimizer = self.setup(net, adam(net))
        if how == "other_seed":
            torch.manual_seed(self.global_rank)
        if how in ("other_seed", "other_batch"):
            model(batch("mlp", self.global_rank if how == "other_batch" else 0, shard_of(self))[0])
        if how == "lone_forward":
            for _ in range(3 + self.is_global_zero):
                model(torch.ones(2, 7))
            self.barrier()
        return distance(
            train(self, model, optimizer, "mlp"), train(PlainTorch(), net := build("mlp"), adam(net), "mlp")
        )


if __name__ == "__main__":
    how = sys.argv[1]
    if how == "initialize":
        initialize()
        assert list_devices("cpu") == ["cpu:0", "cpu:1"]
    layouts = LayoutMap(DeviceMesh((1, 2), ["data", "model"]))
    layouts.update(RULES["mlp"])
    strategy = ModelParallel(layout_map=layouts, batch_dim_name="data")
    if how in ("spawn", "fork"):
        strategy = strategy.as_strategy(start_method=how)
    print(f"RESULT {json.dumps(Trainer(accelerator='cpu', strategy=strategy, devices=2).run(how))}\n", end="")
