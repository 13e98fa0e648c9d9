"""Datasets and samplers that draw random numbers, and the checks that a loader over them resumes exactly."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from fabric_compat.checkpoint import Checkpoint

SIZE, EPOCHS = 7, 3


def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


class Augmented:
    loaded = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded += 1
        return 10 * index + noise()


class Stream(IterableDataset):
    def __iter__(self):
        return (10 * index + noise() for index in range(3))


class Lazy(Sampler):
    """Draws as it goes, between the draws of the training."""

    def __iter__(self):
        return (random.randrange(SIZE) for _ in range(SIZE))


class Eager(Sampler):
    def __iter__(self):
        return iter(np.random.permutation(4).tolist())


def shuffled(**options):
    return DataLoader(Augmented(), batch_size=2, shuffle=True, **options)


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


def train(loader, state, checkpoint=lambda state: None):
    """What it saw. The noise stands for dropout, and a checkpoint follows each batch and each pass."""
    for _ in range(state["epoch"], EPOCHS):
        for batch in loader:
            state["seen"].append([torch.as_tensor(batch).tolist(), noise()])
            checkpoint(state)
        state["epoch"] += 1
        checkpoint(state)
    return state["seen"]


def start():
    return {"epoch": 0, "seen": []}


def assert_continues_from_every_point(folder, make_loader, again_every=1):
    """Resume from each checkpoint of a run. Every `again_every` checkpoints, resume the resumed run too."""
    seed(0)
    expected = train(make_loader(), start())
    seed(0)
    ckpt = Checkpoint(folder / "a", {"data": (loader := make_loader())}, max_to_keep=None)
    paths = [ckpt.save(start())]
    assert train(loader, start(), lambda state: paths.append(ckpt.save(state))) == expected
    for index, path in enumerate(paths):
        seed(99)
        # Through a second checkpoint, which is taken one step after the resume.
        ckpt = Checkpoint(folder / str(index), {"data": (loader := make_loader())}, max_to_keep=None)
        state = ckpt.restore(start(), path)
        later = [ckpt.save(state)]
        assert (
            train(loader, state, lambda state, ckpt=ckpt, later=later: later[1:] or later.append(ckpt.save(state)))
            == expected
        )
        if index % again_every == again_every - 1:
            assert train(loader, ckpt.restore(start(), later[-1])) == expected


def assert_rewinds_in_place(folder, loader, taken):
    ckpt = Checkpoint(folder, {"data": loader})
    batches = iter(loader)
    list(itertools.islice(batches, taken)), ckpt.save({})
    expected = [next(batches).tolist(), next(batches).tolist()]
    ckpt.restore({})
    assert [next(batches).tolist(), next(batches).tolist()] == expected
