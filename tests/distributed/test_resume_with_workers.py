"""A registered loader with worker processes continues from any point as if nothing had happened."""

import pytest
from torch.utils.data import DataLoader

from support.loaders import (
    Augmented,
    Eager,
    Lazy,
    Stream,
    assert_continues_from_every_point,
    assert_rewinds_in_place,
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
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.slow if kind == "workers" else pytest.mark.full) for kind in LOADERS]
)
def test_it_continues_from_every_point(tmp_path, kind):
    assert_continues_from_every_point(tmp_path, LOADERS[kind], again_every=3)


@pytest.mark.parametrize("taken", [0, 2])
def test_a_live_iterator_is_rewound_in_place(tmp_path, taken):
    assert_rewinds_in_place(tmp_path, LOADERS["workers, persistent"](), taken)
