"""`prefetch` against stand-ins for CUDA's streams. `test_gpu.py` has the checks on a real card."""

import collections

import pytest
import torch
from torch.utils.data import DataLoader

from support import fake_streams
from support.fake_streams import OnFakeCard, prefetching
from support.training import on_cpu

cuda = fake_streams.cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*(prefetch|pin_memory|worker processes):UserWarning")


def test_without_workers_nothing_is_loaded_early(cuda):
    with pytest.warns(UserWarning, match="num_workers=0.*Only workers load ahead") as caught:
        loader = prefetching(DataLoader(range(2)))
    assert caught[-1].filename == fake_streams.__file__
    for batch in loader:
        cuda.events.append(f"step on a copy from {batch.made_on}")
    assert cuda.events[::3] == ["copy [0]", "copy [1]"]
    assert cuda.events[2::3] == ["step on a copy from side"] * 2


def test_what_is_not_a_plain_tensor_moves_on_the_current_stream(cuda):
    x, pair = torch.ones(1), collections.namedtuple("Pair", "x name")
    given = {"twice": (x, [x]), "pair": pair(x, "a"), "learnt": torch.ones(1, requires_grad=True), "name": "b"}
    (batch,) = prefetching(DataLoader([given], None, collate_fn=lambda sample: sample))
    first, (second,) = batch["twice"]
    assert first is not second
    assert [tensor.made_on for tensor in (first, second, batch["pair"].x, batch["learnt"])] == ["side"] * 2 + [
        "main"
    ] * 2
    assert (batch["name"], batch["pair"].name) == ("b", "a")


def test_a_loader_that_is_not_moved_says_so(cuda):
    with pytest.warns(UserWarning, match="no effect.*move_to_device=False"):
        loader = prefetching(DataLoader(range(2)), move_to_device=False)
    assert (len(list(loader)), cuda.events) == (2, [])


def test_without_a_gpu_it_warns_and_carries_on():
    with pytest.warns(UserWarning, match="prefetch.*no effect.*CPUAccelerator"):
        lite = on_cpu(prefetch=True)
    assert [batch.item() for batch in lite.setup_dataloaders(DataLoader(range(2)))] == [0, 1]


def test_it_is_off_unless_asked_for(cuda):
    (batch,) = OnFakeCard("cpu").setup_dataloaders(DataLoader(range(1)))
    assert (batch.made_on, batch.blocked, cuda.events) == ("main", False, ["copy [0]"])
