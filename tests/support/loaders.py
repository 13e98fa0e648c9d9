"""Datasets and samplers that draw random numbers, and the checks that a loader over them resumes exactly."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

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


class Seeking(IterableDataset):
    """Its state holds its position. Worker 1 has fewer samples than worker 0."""

    def __init__(self, size=7):
        self.size, self.position, self.read = size, 0, 0

    def __iter__(self):
        worker = getattr(get_worker_info(), "id", 0)
        while self.position < self.size - 3 * worker:
            self.position, self.read = self.position + 1, self.read + 1
            yield self.make_sample(worker)
        self.position = 0

    def make_sample(self, worker):
        return 100 * worker + self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StartingAt(Seeking):
    """Keeps a loaded position for good, as Hugging Face's streams do."""

    start = 0

    def __iter__(self):
        self.position = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["position"]


class Shuffling(Seeking):
    """Its state lacks the order that it has drawn."""

    def __iter__(self):
        order = torch.randperm(SIZE)
        yield from (order[index % 100] for index in super().__iter__())


class Counting(Seeking):
    """Each sample says how many samples this copy of the stream has read."""

    def make_sample(self, worker):
        return torch.tensor([worker, self.position, self.read])


def read_after_resume(folder, make_loader, taken):
    """Return the batch that follows `taken` batches and a restore into a new loader."""
    ckpt, batches = Checkpoint(folder, {"data": (loader := make_loader())}), iter(loader)
    list(itertools.islice(batches, taken)), ckpt.save({})
    Checkpoint(folder, {"data": (loader := make_loader())}).restore({})
    return next(iter(loader)).tolist()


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
