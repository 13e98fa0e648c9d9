"""A small training run that saves checkpoints."""

import pytest
import torch

from fabric_compat.checkpoint import Checkpoint


def state_at(step):
    return {"step": step, "weights": torch.full((5000,), float(step))}


def run_of(folder, count, **options):
    ckpt = Checkpoint(folder, **options)
    for step in range(1, count + 1):
        ckpt.save(state_at(step))
    return ckpt


def a_whole_run(url, **options):
    ckpt = run_of(url, 4, max_to_keep=3, **options)
    ckpt.restore_dict(f"{url}/ckpt-2"), ckpt.save(state_at(30), blocking=False), ckpt.wait()
    other = Checkpoint(url, **options)
    assert other.latest_checkpoint == f"{url}/ckpt-3"
    assert other.restore(state_at(0))["weights"].mean() == 30
    other.save(state_at(40))
    with pytest.raises(RuntimeError, match="Another writer"):
        ckpt.save(state_at(0))
