"""Two cores, launched by torch-xla itself as two threads, the way a TPU v3 chip has them.

The CPU backend's collectives deadlock, so they are replaced by ones of the same contract that go through the host.
"""

import json
import threading
from pathlib import Path

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from pytorch_lightning.lite import LightningLite

from oracle import distance, initial_weights, trained_weights
from xla_resuming import draw_over_passes, is_work_pending_around_save, resuming

meeting, offered, launches = threading.Barrier(2, timeout=60), {}, []
START = initial_weights()


def exchange(value):
    offered[xr.global_ordinal()] = value
    meeting.wait()
    values = [offered[0], offered[1]]
    meeting.wait()
    return values


@torch.no_grad()
def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
    assert reduce_type == xm.REDUCE_SUM
    for tensor in inputs:
        tensor.copy_(sum(exchange(tensor.cpu())) * scale)
    return inputs


def spawn(function, stock=xmp.spawn, **keywords):
    launches.append({name: value for name, value in keywords.items() if name != "args"})
    return stock(function, **keywords)


xmp.spawn, xm.all_reduce = spawn, all_reduce
xm.all_gather = lambda value: torch.cat(exchange(value.cpu())).to(value.device)
xm.rendezvous = lambda tag, payload=b"": exchange(payload)


class Program(LightningLite):
    def run(self, rank_of):
        rank = rank_of(self)
        loader = self.setup_dataloaders(torch.utils.data.DataLoader(range(8), batch_size=2))
        mine = {
            "rank": rank,
            "world size": self.world_size,
            "device": str(self.device),
            "samples": [batch.tolist() for batch in loader],
            "weights": {name: tensor.cpu() for name, tensor in trained_weights(self, START).items()},
            "own weight": self.setup(torch.nn.PReLU(init=rank)).weight.item(),
            "gathered number": self.all_gather(torch.tensor(rank)).tolist(),
            "gathered row": self.all_gather(torch.tensor([rank, 7])).tolist(),
            "mean": self.all_reduce(torch.tensor(float(rank))).item(),
            "broadcast": self.broadcast({"from": "rank one"} if rank else None, src=1),
        }
        self.save({"rank": torch.tensor(rank, device=self.device)}, "saved.pt")
        pending, runs = exchange(is_work_pending_around_save(self)), exchange(resuming(self))
        folders = sorted(path.name for path in Path().glob("MultihostCheckpoint-?"))
        draws = [draw_over_passes(self, is_registered) for is_registered in (False, True)]
        of_checkpoints = {"pending": pending, "runs": runs, "folders": folders, "draws": draws}
        return {"returned by": rank, "ranks": exchange(mine), **of_checkpoints}


if __name__ == "__main__":
    result = Program(tpu_cores=2).run(lambda lite: lite.global_rank)  # No pickle takes a lambda.
    # Only now, because autograd does not survive a fork.
    for found in result["ranks"]:
        found["error"] = distance(found.pop("weights"), trained_weights())
    print("RESULT", json.dumps({**result, "launches": launches, "saved by": torch.load("saved.pt")["rank"].item()}))
