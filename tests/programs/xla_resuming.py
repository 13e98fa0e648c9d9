"""Training with `Checkpoint` on each TPU core, for `xla_one_core.py` and `xla_two_cores.py`."""

import signal

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.utils.data import DataLoader

from fabric_compat.checkpoint import Checkpoint, MultihostCheckpoint

DATA = torch.arange(48.0).view(24, 2).sin()


def train(lite, kind, folder, seed, preempted_at=None):
    """Return the weights and the batches of one pass with dropout. The last core signals itself at `preempted_at`."""
    xm.set_rng_state(seed)
    net = torch.nn.Linear(2, 2)
    net.load_state_dict({"weight": seed + DATA[:2], "bias": DATA[2]})
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))
    loader = lite.setup_dataloaders(DataLoader(DATA, batch_size=3))
    checkpoint = kind(folder, {"data": loader}, preemptible=True)
    state = checkpoint.restore_or_initialize(
        {"model": model, "optimizer": optimizer, "seen": [], "total": torch.zeros(2, device=lite.device)}
    )
    for batch in loader:
        optimizer.zero_grad()
        lite.backward(torch.nn.functional.dropout(model(batch), 0.5).square().mean())
        optimizer.step()
        state["seen"].append(batch.sum())
        state["total"] += batch.sum(0)
        lite.barrier()
        if len(state["seen"]) == preempted_at and lite.global_rank == lite.world_size - 1:
            signal.raise_signal(signal.SIGUSR1)
        if checkpoint.save_if_preempted(state):
            break
    seen = [(total.device.type, total.item()) for total in state["seen"]]
    return {"weights": net.weight.tolist(), "seen": seen, "total": state["total"].tolist()}


def resuming(lite):
    found = {}
    for kind in (Checkpoint, MultihostCheckpoint):
        name = kind.__name__
        straight, stopped = train(lite, kind, f"{name}-straight", 1), train(lite, kind, name, 1, preempted_at=2)
        found[name] = {
            "straight": straight,
            "stopped after": len(stopped["seen"]),
            "resumed": train(lite, kind, name, 2),
        }
    return found


def is_work_pending_around_save(lite):
    """Pending work may hold a collective, which the saving core would wait in alone."""
    tensors = [torch.ones(2, device=lite.device) * 3]
    before = torch_xla._XLAC._check_tensor_need_materialization(tensors)
    lite.save({}, "flushed.pt")
    return before + torch_xla._XLAC._check_tensor_need_materialization(tensors)


def draw_over_passes(lite, is_registered):
    xm.set_rng_state(0)
    loader, drawn = lite.setup_dataloaders(DataLoader(DATA, batch_size=6)), []
    checkpoint = Checkpoint("drawing", {"data": loader}, preemptible=True) if is_registered else None
    for _ in (*loader, *loader):
        drawn.append(torch.rand(1, device=lite.device))
    for _ in loader:
        drawn.append(torch.rand(1, device=lite.device))
        if is_registered:
            checkpoint.save_if_preempted({})
            lite.save({}, "drawing.pt")
    return torch.cat(drawn).tolist()
