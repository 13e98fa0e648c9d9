"""An old program on two processes, which reports what `--compile` and `--prefetch` did on each."""

import json
import sys
from functools import partial

import torch
from pytorch_lightning.lite import LightningLite

from oracle import adam, batch, distance, initial_weights, net_with, train, trained_weights

GRAPHS = []


def noting(graph, inputs):
    GRAPHS.append(graph)
    return graph


torch.compile = partial(torch.compile, backend=noting)


class Program(LightningLite):
    def run(self):
        net = net_with(initial_weights())
        model, optimizer = self.setup(net, adam(net))
        weights = train(self, model, optimizer)
        graphs = len(GRAPHS)
        optimizer.zero_grad()
        with self.no_backward_sync(model):
            self.backward(model(batch(0, self.global_rank, 2)[0]).sum())
        mine, theirs = self.all_gather(net.first.bias.grad)
        found = {
            "graphs": self.all_gather(graphs).tolist(),
            "error": distance(weights, trained_weights()),
            "module": type(model.module).__name__,
            "key": next(iter(weights)),
            "kept gradients local": not torch.equal(mine, theirs),
        }
        self.print("RESULT", json.dumps(found))


if __name__ == "__main__":
    Program(accelerator="cpu", devices=2, strategy=sys.argv[1]).run()
