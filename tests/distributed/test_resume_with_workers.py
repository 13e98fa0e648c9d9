"""A registered loader with worker processes continues from any point as if nothing had happened."""

import pytest
from torch.utils.data import DataLoader

from support.caller import Caller
from support.loaders import (
    Augmented,
    Counting,
    Eager,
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
)

pytestmark = pytest.mark.filterwarnings("error:A loader does not", "ignore::fabric_compat.LiteDeprecationWarning")
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "workers": lambda: shuffled(**FORK),
    "workers, persistent": lambda: shuffled(**FORK, persistent_workers=True),
    "workers, lazy": lambda: DataLoader(Augmented(), sampler=Lazy(), **FORK, prefetch_factor=1),
    "workers, unbatched": lambda: DataLoader(Augmented(), None, sampler=Eager(), **FORK, persistent_workers=True),
    "workers, iterable": lambda: DataLoader(Stream(), 2, **FORK),
    "workers, iterable, persistent": lambda: DataLoader(Stream(), 2, **FORK, persistent_workers=True),
    "workers, seeking": lambda: DataLoader(Seeking(), 2, **FORK),
    "workers, seeking, persistent": lambda: DataLoader(StartingAt(), 2, **FORK, persistent_workers=True),
    "workers, with a state, but shuffling": lambda: DataLoader(Shuffling(), 2, **FORK),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.slow if kind == "workers" else pytest.mark.full) for kind in LOADERS]
)
def test_it_continues_from_every_point(tmp_path, kind):
    assert_continues_from_every_point(tmp_path, LOADERS[kind], again_every=3)


@pytest.mark.parametrize("taken", [0, 2])
def test_a_live_iterator_is_rewound_in_place(tmp_path, taken):
    assert_rewinds_in_place(tmp_path, LOADERS["workers, persistent"](), taken)


def test_the_stream_of_each_worker_seeks(tmp_path):
    assert read_after_resume(tmp_path, lambda: DataLoader(Counting(50), None, **FORK), 31) == [1, 16, 1]


def collate_with_noise(rows):
    return [row["number"] + noise() for row in rows]


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, FORK, {**FORK, "persistent_workers": True}], ids=["0", "2", "persistent"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_hugging_face_stream_continues_from_every_point(tmp_path, options, is_shuffled):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"number": range(12)}).to_iterable_dataset(num_shards=2)
        stream = stream.shuffle(seed=0, buffer_size=3) if is_shuffled else stream
        return DataLoader(stream, 3, collate_fn=collate_with_noise, **options)

    assert_continues_from_every_point(tmp_path, make, again_every=5)


@pytest.mark.parametrize(
    "options", [pytest.param({}, id="0", marks=pytest.mark.slow), pytest.param(FORK, id="2", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_a_stateful_loader_continues_from_every_point(ranks, tmp_path, options, strategy):
    ranks(1).run(resume_stateful_loader, tmp_path, options, strategy)


def resume_stateful_loader(folder, options, strategy):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def resume(lite):
        def make():
            return lite.setup_dataloaders(StatefulDataLoader(range(7), batch_size=2, shuffle=True, **options))

        assert_continues_from_every_point(folder, make, again_every=3)

    Caller("cpu", strategy, 1).run(resume)
