"""`prefetch` against stand-ins for CUDA's streams. `test_gpu.py` has the checks on a real card."""

import collections
import contextlib
import itertools
import multiprocessing
import random
import traceback

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.lite import _prefetch
from fabric_compat.metrics._passes import current_batch
from support import wait_until
from training import on_cpu

pytestmark = pytest.mark.filterwarnings("ignore:.*(prefetch|pin_memory|worker processes):UserWarning")


class FakeCuda:
    """A copy to the card is a clone that knows its stream. `events` has the order of copies and waits."""

    def __init__(self):
        self.events, self.stream = [], "main"

    @contextlib.contextmanager
    def on(self, stream):
        self.stream = stream
        yield
        self.stream = "main"

    def wait_stream(self, stream):
        self.events.append(f"wait for {stream}")

    def to(self, tensor, *args, **kwargs):
        if args != (torch.device("cuda"),):
            return super(torch.Tensor, tensor).to(*args, **kwargs)
        self.events.append(f"copy {tensor.tolist()}")
        copy = tensor.clone()
        copy.made_on, copy.blocked = self.stream, not kwargs.get("non_blocking")
        return copy


class OnFakeCard(Lite, release="2"):
    device = torch.device("cuda")


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(_prefetch, "_side_stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", fake.on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: fake)
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kwargs: fake.to(*args, **kwargs))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: setattr(tensor, "used_on", stream))
    return fake


@pytest.fixture
def fast_workers(monkeypatch):
    """Workers that always have the next batch ready in time."""
    arrived = _prefetch._arrived

    def once_arrived(iterator):
        if getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0):
            assert wait_until(lambda: arrived(iterator) is not None, 60)
        return arrived(iterator)

    monkeypatch.setattr(_prefetch, "_arrived", once_arrived)


def prefetching(loader, **options):
    return OnFakeCard("cpu", prefetch=True).setup_dataloaders(loader, **options)


def test_the_next_copy_starts_before_the_step_which_waits_only_for_its_own(cuda, fast_workers):
    for batch in prefetching(DataLoader(range(3), num_workers=2)):
        cuda.events.append(f"step {batch.tolist()}")
        assert (batch.made_on, batch.blocked, batch.used_on) == ("side", False, cuda)
    assert cuda.events == [
        *("copy [0]", "wait for side", "copy [1]", "step [0]"),
        *("wait for side", "copy [2]", "step [1]"),
        *("wait for side", "step [2]"),
    ]


def test_without_workers_nothing_is_loaded_early(cuda):
    with pytest.warns(UserWarning, match="num_workers=0.*Only workers load ahead") as caught:
        loader = prefetching(DataLoader(range(2)))
    assert caught[-1].filename == __file__
    for batch in loader:
        cuda.events.append(f"step on a copy from {batch.made_on}")
    assert cuda.events[::3] == ["copy [0]", "copy [1]"]
    assert cuda.events[2::3] == ["step on a copy from side"] * 2


class AfterEachStep(IterableDataset):
    def __init__(self):
        self.steps = multiprocessing.Semaphore()

    def __iter__(self):
        for index in range(3):
            self.steps.acquire(timeout=60)
            yield index


def test_a_step_does_not_wait_for_a_batch_that_depends_on_it(cuda):
    data = AfterEachStep()
    for batch in prefetching(DataLoader(data, num_workers=1, timeout=30)):
        assert cuda.events[-2:] == [f"copy {batch.tolist()}", "wait for side"]
        data.steps.release()
    assert len(cuda.events) == 6


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random()])


class NoisyStream(IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, range(8))


class Drawing:
    """A sampler that draws each index from the generator which dropout uses."""

    def __iter__(self):
        return (int(torch.randint(8, ())) for _ in range(12))


LOADERS = {
    "no workers": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "a sampler that draws": lambda: DataLoader(Noisy(), 2, sampler=Drawing(), num_workers=1),
    "persistent workers": lambda: DataLoader(Noisy(), 1, shuffle=True, num_workers=2, persistent_workers=True),
    "iterable": lambda: DataLoader(NoisyStream(), 1, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_no_random_draw_moves_even_after_a_break(cuda, fast_workers, kind):
    def seen(loader):
        torch.manual_seed(0), random.seed(0)
        return [(batch, torch.rand(1)) for limit in (2, None) for batch in itertools.islice(loader, limit)]

    assert_close(seen(prefetching(LOADERS[kind]())), seen(LOADERS[kind]()), rtol=0, atol=0)


def test_a_checkpoint_has_the_position_of_the_step_and_a_restore_drops_what_was_copied(cuda, fast_workers, tmp_path):
    loader = prefetching(DataLoader(range(4), num_workers=1))
    checkpoint, batches = Checkpoint(tmp_path, {"data": loader}), iter(loader)
    assert next(batches).item() == 0
    assert cuda.events[-1] == "copy [1]"
    checkpoint.save({"step": 1})
    assert [next(batches).item(), next(batches).item()] == [1, 2]
    checkpoint.restore({"step": 0})
    assert [batch.item() for batch in batches] == [1, 2, 3]


def test_metrics_learn_of_the_padding_with_the_batch_that_has_it(cuda, fast_workers):
    sampler = DistributedSampler(range(7), 2, 1, shuffle=False)
    loader = prefetching(DataLoader(range(7), 2, sampler=sampler, num_workers=1))
    assert [current_batch(batch, None, in_this_thread=True).repeats for batch in loader] == [(), (1,)]


class FailsAtTwo(Noisy):
    def __getitem__(self, index):
        return 2 // (2 - index)


def test_a_workers_error_comes_at_its_own_batch(cuda, fast_workers):
    batches = iter(prefetching(DataLoader(FailsAtTwo(), num_workers=1)))
    assert [next(batches).item(), next(batches).item()] == [1, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    traceback.clear_frames(caught.tb)  # Left to the garbage collector, the worker takes five seconds to stop.


def test_what_is_not_a_plain_tensor_moves_on_the_current_stream(cuda):
    x, pair = torch.ones(1), collections.namedtuple("Pair", "x name")
    given = {"twice": (x, [x]), "pair": pair(x, "a"), "learnt": torch.ones(1, requires_grad=True), "name": "b"}
    (batch,) = prefetching(DataLoader([given], None, collate_fn=lambda sample: sample))
    first, (second,) = batch["twice"]
    assert first is not second
    assert [each.made_on for each in (first, second, batch["pair"].x, batch["learnt"])] == ["side"] * 2 + ["main"] * 2
    assert (batch["name"], batch["pair"].name) == ("b", "a")


def test_a_copy_from_inference_mode_is_not_given_to_training(cuda, fast_workers):
    batches = iter(prefetching(DataLoader(range(2), num_workers=1)))
    with torch.inference_mode():
        assert next(batches).is_inference()
    assert not next(batches).is_inference()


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
