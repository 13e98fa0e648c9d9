"""Two ranks under torchrun, which save one step and are then stopped: `restarted.py LIBRARY EVENT`."""

import json
import os
import sys
import time

import torch.distributed as dist

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint

library, event = sys.argv[1:]
if library == "lite":
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    Lite("cpu", "ddp", devices, num_nodes=2 // devices, release="2").launch()
else:
    # torch's own keys outlive an attempt too, so a plain program has to give each attempt a store of its own.
    attempt = int(os.path.exists("run"))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    group = {"rank": int(os.environ["RANK"]), "world_size": 2, "store": dist.PrefixStore(f"{attempt}", store)}
    dist.init_process_group("gloo", **group)

checkpoint = Checkpoint("run", preemptible=event == "await preemption")
step = checkpoint.restore_or_initialize({"step": 0})["step"]
checkpoint.save({"step": step + 1})
if event == "await preemption":
    while not checkpoint.save_if_preempted({"step": step + 2}):
        time.sleep(0.1)
elif step == 0:
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    time.sleep(600)  # As a rank does that waits in NCCL for a dead one.
print("RESULT", json.dumps({"resumed at": step}))
