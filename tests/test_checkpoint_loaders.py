"""A registered loader yields what it did before, and continues from any point as if nothing had happened."""

import copy
import itertools
import pickle
import random

import lightning.fabric
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, WeightedRandomSampler

from fabric_compat.checkpoint import Checkpoint, _draws
from training import on_cpu

pytestmark = pytest.mark.filterwarnings("error:A loader does not", "ignore::fabric_compat.LiteDeprecationWarning")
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


class OwnStream(Sampler):
    def __init__(self):
        self.stream = np.random.default_rng(5)

    def __iter__(self):
        return iter(self.stream.permutation(SIZE).tolist())


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * each for each in super().__iter__())


def shuffled(**options):
    return DataLoader(Augmented(), batch_size=2, shuffle=True, **options)


def with_epochs():
    return DataLoader(data := Augmented(), batch_size=2, sampler=DistributedSampler(data, 1, 0))


FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": shuffled,
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Augmented(), 2, sampler=WeightedRandomSampler([1] * SIZE, SIZE)),
    "lazy": lambda: DataLoader(Augmented(), 2, sampler=Lazy()),
    "own stream": lambda: DataLoader(Augmented(), 2, sampler=OwnStream()),
    "subclass": lambda: Doubling(Augmented(), 2, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 2),
    "lite": lambda: on_cpu().setup_dataloaders(with_epochs()),
    "lite 1.7": lambda: on_cpu("1.7").setup_dataloaders(shuffled()),
    "fabric": lambda: lightning.fabric.Fabric(accelerator="cpu").setup_dataloaders(with_epochs()),
    "workers": lambda: shuffled(**FORK),
    "workers, persistent": lambda: shuffled(**FORK, persistent_workers=True),
    "workers, lazy": lambda: DataLoader(Augmented(), sampler=Lazy(), **FORK, prefetch_factor=1),
    "workers, unbatched": lambda: DataLoader(Augmented(), None, sampler=Eager(), **FORK, persistent_workers=True),
    "workers, iterable": lambda: DataLoader(Stream(), 2, **FORK),
    "workers, iterable, persistent": lambda: DataLoader(Stream(), 2, **FORK, persistent_workers=True),
}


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


def mark_of(kind):
    return [pytest.mark.full] if ", " in kind else [pytest.mark.slow] * (kind == "workers")


@pytest.mark.parametrize("kind", [pytest.param(each, marks=mark_of(each)) for each in LOADERS])
def test_it_continues_from_every_point(tmp_path, kind):
    seed(0)
    expected = train(LOADERS[kind](), start())
    seed(0)
    ckpt = Checkpoint(tmp_path / "a", {"data": (loader := LOADERS[kind]())}, max_to_keep=None)
    paths = [ckpt.save(start())]
    assert train(loader, start(), lambda state: paths.append(ckpt.save(state))) == expected
    for index, path in enumerate(paths):
        seed(99)
        # Through a second checkpoint, which is taken one step after the resume.
        ckpt = Checkpoint(tmp_path / str(index), {"data": (loader := LOADERS[kind]())}, max_to_keep=None)
        state = ckpt.restore(start(), path)
        later = [ckpt.save(state)]
        assert (
            train(loader, state, lambda state, ckpt=ckpt, later=later: later[1:] or later.append(ckpt.save(state)))
            == expected
        )
        if index % 3 == 2 or "workers" not in kind:
            assert train(loader, ckpt.restore(start(), later[-1])) == expected


def test_skipping_ahead_loads_no_samples(tmp_path):
    ckpt = Checkpoint(tmp_path, {"data": (loader := shuffled())})
    batches = iter(loader)
    next(batches), next(batches), ckpt.save({})
    Checkpoint(tmp_path, {"data": (loader := shuffled())}).restore({})
    assert (len(list(loader)), loader.dataset.loaded) == (2, 3)


@pytest.mark.parametrize("kind", ["shuffled", "lite", "workers, persistent"])
@pytest.mark.parametrize("taken", [0, 2])
def test_a_live_iterator_is_rewound_in_place(tmp_path, kind, taken):
    ckpt = Checkpoint(tmp_path, {"data": (loader := LOADERS[kind]())})
    batches = iter(loader)
    list(itertools.islice(batches, taken)), ckpt.save({})
    expected = [next(batches).tolist(), next(batches).tolist()]
    ckpt.restore({})
    assert [next(batches).tolist(), next(batches).tolist()] == expected


def test_a_pass_that_was_left_is_not_continued(tmp_path):
    ckpt = Checkpoint(tmp_path, {"data": (loader := shuffled())})
    next(iter(loader)), ckpt.save({})
    expected = torch.cat(list(loader))
    ckpt.restore({})
    assert torch.equal(torch.cat(list(loader)), expected)


def zipped(loader, other):
    return (x + y for x, y in zip(loader, other, strict=False))


def with_a_pass_inside(loader, other):
    return (batch + sum(each.sum() for each in loader) for batch in loader)


@pytest.mark.parametrize("use", [zipped, with_a_pass_inside])
@pytest.mark.parametrize("kind", ["shuffled", "lite", "fabric"])
def test_several_passes_at_once(tmp_path, kind, use):
    class Batches:
        def __init__(self, folder):
            self.loaders = {"loader": LOADERS[kind](), "other": LOADERS[kind]()}
            self.ckpt = Checkpoint(folder, self.loaders, max_to_keep=None)

        def __iter__(self):
            return use(**self.loaders)

    first, paths = Batches(tmp_path), []
    expected = train(first, start(), lambda state: paths.append(first.ckpt.save(state)))
    for path in paths:
        again = Batches(tmp_path)
        assert train(again, again.ckpt.restore(start(), path)) == expected


def halfway(folder, loader):
    ckpt = Checkpoint(folder, {"data": loader})
    batches = iter(loader)
    for _ in range(3):
        next(batches), noise()
    ckpt.save({})


def test_another_batch_size_is_reported_and_starts_the_pass_again(tmp_path):
    halfway(tmp_path, shuffled())
    with pytest.warns(RuntimeWarning, match=r"position of side_state\['data'\] \(batch_size was 2\)"):
        Checkpoint(tmp_path, {"data": (loader := DataLoader(Augmented()))}).restore({})
    assert len(list(loader)) == SIZE


def test_a_sampler_that_cannot_be_played_again_is_reported(tmp_path):
    halfway(tmp_path, DataLoader(Augmented(), sampler=[0, 1, 2, 3]))
    Checkpoint(tmp_path, {"data": (loader := DataLoader(Augmented(), sampler=[3, 2, 1, 0]))}).restore({})
    with pytest.warns(RuntimeWarning, match="gave other indices"):
        iter(loader)


def test_records_have_a_limit_that_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(_draws, "MAX_RECORDS", 1)
    halfway(tmp_path, LOADERS["lazy"]())
    Checkpoint(tmp_path, {"data": (loader := LOADERS["lazy"]())}).restore({})
    with pytest.warns(RuntimeWarning, match="drew from the shared generators"):
        iter(loader)


def test_other_loaders_and_copies_stay_plain(tmp_path):
    registered, other = shuffled(), shuffled()
    Checkpoint(tmp_path, {"data": registered})
    for each in (other, copy.copy(registered), pickle.loads(pickle.dumps(registered))):
        assert type(each) is DataLoader
        assert type(iter(each)).__module__ == "torch.utils.data.dataloader"


def test_loaders_without_a_position_are_refused(tmp_path):
    with pytest.raises(ValueError, match="in_order=False"):
        Checkpoint(tmp_path, {"data": shuffled(num_workers=1, in_order=False)})
    with pytest.raises(TypeError, match="Register it"):
        Checkpoint(tmp_path).save({"data": shuffled()})
