# lightning: 1.8.6
"""From 1.8 misuse raises the built-in exception types, and more spellings of a strategy are accepted."""

import json

import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader


def outcome(action):
    try:
        action()
    except (ValueError, TypeError, RuntimeError) as error:
        return next(kind.__name__ for kind in (ValueError, TypeError, RuntimeError) if isinstance(error, kind))
    except MisconfigurationException:
        return "MisconfigurationException"
    return "accepted"


class Lite(LightningLite):
    def run(self):
        net = nn.Linear(1, 1)
        model, optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        loader = self.setup_dataloaders(DataLoader([1, 2]))
        return {
            "model_twice": outcome(lambda: self.setup(model)),
            "optimizer_twice": outcome(lambda: self.setup(net, optimizer)),
            "loader_twice": outcome(lambda: self.setup_dataloaders(loader)),
            "not_a_loader": outcome(lambda: self.setup_dataloaders([1, 2])),
            "no_sync_without_setup": outcome(lambda: self.no_backward_sync(net).__enter__()),
        }


class WithoutRun(LightningLite):
    pass


if __name__ == "__main__":
    result = Lite().run()
    result["without_run"] = outcome(WithoutRun)
    result["precision_8"] = outcome(lambda: Lite(precision=8))
    result["plugin"] = outcome(lambda: Lite(plugins=[object()]))
    result["accelerators"] = {
        name: outcome(lambda: Lite(accelerator=name, devices=1)) for name in ("gpu", "cuda", "ipu", "ddp")
    }
    names = ["round_robin", "ddp2", "ddp_cpu", "horovod", "dp", "DDP", "ddp_notebook"]
    names += [f"{name}_find_unused_parameters_false" for name in ("ddp", "ddp_spawn", "ddp_fork")]
    result["strategies"] = {name: outcome(lambda: Lite(accelerator="cpu", devices=2, strategy=name)) for name in names}
    print("RESULT", json.dumps(result))
