# lightning: 1.5.10
# tolerance: 1e-3
"""In 1.5 step(closure) returns nothing; the wrapper hides the model's attributes and setup() returns a list."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.lite import LightningLite
from torch import nn


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


class Lite(LightningLite):
    def run(self):
        torch.manual_seed(0)
        net = nn.Linear(3, 1)
        both = self.setup(net, torch.optim.LBFGS(net.parameters(), lr=0.5, max_iter=3))
        model, optimizer = both
        x, y = samples(12)
        losses = []

        def closure():
            model.zero_grad()
            loss = F.mse_loss(model(x), y)
            self.backward(loss)
            losses.append(loss.item())
            return loss

        returned = [optimizer.step(closure), optimizer.step(closure=closure)]
        model.zero_grad()
        after_zero_grad = net.bias.grad.tolist()
        model.zero_grad(set_to_none=True)
        return {
            "returned": returned,
            "losses": losses,
            "weight": net.weight.tolist(),
            "grad_after_zero_grad": [after_zero_grad, net.bias.grad],
            "setup_returns": type(both).__name__,
            "optimizer": [type(optimizer).__name__, type(optimizer.optimizer).__name__],
            "is_lbfgs": isinstance(optimizer, torch.optim.LBFGS),
            "in_features": getattr(model, "in_features", "hidden"),
            "parameters": [name for name, _ in model.named_parameters()],
            "device_and_dtype": [str(model.device), str(model.dtype)],
        }


if __name__ == "__main__":
    print("RESULT", json.dumps(Lite().run()))
