"""A plain torch program for torchrun, which names its card everywhere and never makes it the current one."""

import json
import os
import signal

import torch
import torch.distributed as dist

from fabric_compat.checkpoint import Checkpoint

dist.init_process_group("nccl")
card = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.all_reduce(torch.ones(1, device=card))
checkpoint = Checkpoint("run", preemptible=True)
checkpoint.restore_or_initialize({})
first = torch.rand(4, device=card)
checkpoint.restore({})
result = {
    "draws the same": torch.equal(first, torch.rand(4, device=card)),
    "preempted": [checkpoint.save_if_preempted({})],
}
if card.index == 1:
    signal.raise_signal(signal.SIGUSR1)
result["preempted"].append(checkpoint.save_if_preempted({}))
result["uses only its card"] = torch.cuda.memory_reserved(1 - card.index) == 0
os.write(1, f"RESULT {json.dumps(result)}\n".encode())
dist.destroy_process_group()
