"""A registered loader yields what it did before, and continues from any point as if nothing had happened."""

import copy
import itertools
import pickle

import lightning.fabric
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Sampler, WeightedRandomSampler

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.data.resume import sampler_replay as _draws
from support.loaders import (
    SIZE,
    Augmented,
    Counting,
    Lazy,
    Seeking,
    Shuffling,
    StartingAt,
    Stream,
    assert_continues_from_every_point,
    assert_rewinds_in_place,
    noise,
    read_after_resume,
    shuffled,
    start,
    train,
)
from support.training import on_cpu

pytestmark = pytest.mark.filterwarnings("error:A loader does not", "ignore::fabric_compat.LiteDeprecationWarning")


class OwnStream(Sampler):
    def __init__(self):
        self.stream = np.random.default_rng(5)

    def __iter__(self):
        return iter(self.stream.permutation(SIZE).tolist())


class ShufflingAtOnce(Shuffling):
    def __iter__(self):
        return map(torch.randperm(SIZE).__getitem__, Seeking.__iter__(self))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * index for index in super().__iter__())


def with_epochs():
    return DataLoader(data := Augmented(), batch_size=2, sampler=DistributedSampler(data, 1, 0))


LOADERS = {
    "shuffled": shuffled,
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Augmented(), 2, sampler=WeightedRandomSampler([1] * SIZE, SIZE)),
    "lazy": lambda: DataLoader(Augmented(), 2, sampler=Lazy()),
    "own stream": lambda: DataLoader(Augmented(), 2, sampler=OwnStream()),
    "subclass": lambda: Doubling(Augmented(), 2, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 2),
    "seeking": lambda: DataLoader(Seeking(), 2),
    "seeking, with a starting point": lambda: DataLoader(StartingAt(), 2),
    "with a state, but shuffling": lambda: DataLoader(Shuffling(), 2),
    "with a state, but shuffling as it starts": lambda: DataLoader(ShufflingAtOnce(), 2),
    "with replacement": lambda: DataLoader(Augmented(), None, sampler=RandomSampler(range(SIZE), True, 4)),
    "lite": lambda: on_cpu().setup_dataloaders(with_epochs()),
    "lite 1.7": lambda: on_cpu("1.7").setup_dataloaders(shuffled()),
    "fabric": lambda: lightning.fabric.Fabric(accelerator="cpu").setup_dataloaders(with_epochs()),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", LOADERS)
def test_it_continues_from_every_point(tmp_path, kind):
    assert_continues_from_every_point(tmp_path, LOADERS[kind])


def test_skipping_ahead_loads_no_samples(tmp_path):
    ckpt = Checkpoint(tmp_path, {"data": (loader := shuffled())})
    batches = iter(loader)
    next(batches), next(batches), ckpt.save({})
    Checkpoint(tmp_path, {"data": (loader := shuffled())}).restore({})
    assert (len(list(loader)), loader.dataset.loaded) == (2, 3)


@pytest.mark.parametrize("kind", ["shuffled", "lite"])
@pytest.mark.parametrize("taken", [0, 2])
def test_a_live_iterator_is_rewound_in_place(tmp_path, kind, taken):
    assert_rewinds_in_place(tmp_path, LOADERS[kind](), taken)


def test_a_pass_that_was_left_is_not_continued(tmp_path):
    ckpt = Checkpoint(tmp_path, {"data": (loader := shuffled())})
    next(iter(loader)), ckpt.save({})
    expected = torch.cat(list(loader))
    ckpt.restore({})
    assert torch.equal(torch.cat(list(loader)), expected)


def zipped(loader, other):
    return (x + y for x, y in zip(loader, other, strict=False))


def with_a_pass_inside(loader, other):
    return (batch + sum(batch.sum() for batch in loader) for batch in loader)


@pytest.mark.exhaustive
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


def test_another_dataset_is_reported_and_starts_the_pass_again(tmp_path):
    halfway(tmp_path, shuffled())
    with pytest.warns(RuntimeWarning, match=r"position of side_state\['data'\] \(len\(dataset\) was 7\)"):
        Checkpoint(tmp_path, {"data": (loader := DataLoader(range(10), 2))}).restore({})
    assert len(list(loader)) == 5


def test_torchs_samplers_jump_to_their_position(tmp_path, monkeypatch):
    def make():
        return DataLoader(range(1000), 2, shuffle=True)

    ckpt, batches = Checkpoint(tmp_path, {"data": (loader := make())}), iter(loader)
    list(itertools.islice(batches, 400)), ckpt.save({})
    Checkpoint(tmp_path, {"data": (loader := make())}).restore({})
    draws, stock = [], _draws.SamplerReplay.draw
    monkeypatch.setattr(_draws.SamplerReplay, "draw", lambda *args: (draws.append(1), stock(*args))[1])
    resumed = iter(loader)
    assert len(draws) < 5
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


def test_a_jump_into_another_order_is_reported(tmp_path):
    def make(seed):
        return DataLoader(range(100), 4, sampler=DistributedSampler(range(100), 1, 0, seed=seed))

    halfway(tmp_path, make(0))
    Checkpoint(tmp_path, {"data": (loader := make(1))}).restore({})
    with pytest.warns(RuntimeWarning, match="gave other indices"):
        iter(loader)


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
    for unregistered in (other, copy.copy(registered), pickle.loads(pickle.dumps(registered))):
        assert type(unregistered) is DataLoader
        assert type(iter(unregistered)).__module__ == "torch.utils.data.dataloader"


def test_loaders_without_a_position_are_refused(tmp_path):
    with pytest.raises(ValueError, match="in_order=False"):
        Checkpoint(tmp_path, {"data": shuffled(num_workers=1, in_order=False)})
    with pytest.raises(TypeError, match="Register it"):
        Checkpoint(tmp_path).save({"data": shuffled()})


def test_a_stream_with_a_state_seeks(tmp_path):
    assert read_after_resume(tmp_path, lambda: DataLoader(Counting(50), None), 30) == [0, 31, 1]


@pytest.mark.parametrize("state", [{"epoch": 0}, {"file": object()}], ids=["no position", "cannot be stored"])
def test_a_stream_whose_state_is_of_no_use_is_read_again(tmp_path, state):
    class Vague(Counting):
        def state_dict(self):
            return {**state, "position": self.position} if "file" in state else state

    assert read_after_resume(tmp_path, lambda: DataLoader(Vague(50), None), 30) == [0, 31, 31]


def test_a_stream_that_has_sought_keeps_the_rest_of_its_state(tmp_path):
    class Numbered(Seeking):
        epoch = 0

        def __iter__(self):
            self.epoch += self.position == 0
            return (100 * self.epoch + sample for sample in super().__iter__())

        def state_dict(self):
            return {**super().state_dict(), "epoch": self.epoch}

        def load_state_dict(self, state):
            vars(self).update(state)

    ckpt = Checkpoint(tmp_path, {"data": (loader := DataLoader(Numbered(3), None))})
    list(loader), next(batches := iter(loader)), next(batches), ckpt.save({})
    Checkpoint(tmp_path, {"data": (loader := DataLoader(Numbered(3), None))}).restore({})
    assert [*loader, *loader] == [202, 300, 301, 302]
