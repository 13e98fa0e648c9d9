"""A 1.9 script for `lightning run model`, which starts no process itself. The real 1.9.5 runs it too."""

import json
import sys

import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

fabric = Fabric(**json.loads(sys.argv[1]))
is_started = torch.distributed.is_initialized()
early = [fabric.global_rank, fabric.world_size]
loader = fabric.setup_dataloaders(DataLoader(range(8), batch_size=4))
result = {
    "started_by_constructor": is_started,
    "ranks": fabric.all_gather(torch.tensor(early)).tolist(),
    "samples": fabric.all_gather(next(iter(loader))).tolist(),
}
if len(sys.argv) > 2:
    from old_parts import observe

    result.update(observe(fabric))
fabric.print("RESULT", json.dumps(result))
