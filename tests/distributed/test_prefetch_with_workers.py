"""`prefetch` with worker processes, against stand-ins for CUDA's streams."""

import itertools
import multiprocessing
import random
import traceback

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.data import prefetch as _prefetch
from fabric_compat.data.iterations import find_current_batch
from support import fake_streams, wait_until
from support.fake_streams import prefetching

cuda = fake_streams.cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*(prefetch|pin_memory|worker processes):UserWarning")


@pytest.fixture
def fast_workers(monkeypatch):
    """Workers that always have the next batch ready in time."""
    arrived = _prefetch._peek_next_batch

    def once_arrived(iterator):
        if getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0):
            assert wait_until(lambda: arrived(iterator) is not None, 60)
        return arrived(iterator)

    monkeypatch.setattr(_prefetch, "_peek_next_batch", once_arrived)


def test_the_next_copy_starts_before_the_step_which_waits_only_for_its_own(cuda, fast_workers):
    for batch in prefetching(DataLoader(range(3), num_workers=2)):
        cuda.events.append(f"step {batch.tolist()}")
        assert (batch.made_on, batch.blocked, batch.used_on) == ("side", False, cuda)
    assert cuda.events == [
        *("copy [0]", "wait for side", "copy [1]", "step [0]"),
        *("wait for side", "copy [2]", "step [1]"),
        *("wait for side", "step [2]"),
    ]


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
    assert [find_current_batch(batch, None, in_this_thread=True).repeats for batch in loader] == [(), (1,)]


class FailsAtTwo(Noisy):
    def __getitem__(self, index):
        return 2 // (2 - index)


def test_a_workers_error_comes_at_its_own_batch(cuda, fast_workers):
    batches = iter(prefetching(DataLoader(FailsAtTwo(), num_workers=1)))
    assert [next(batches).item(), next(batches).item()] == [1, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    traceback.clear_frames(caught.tb)  # Left to the garbage collector, the worker takes five seconds to stop.


def test_a_copy_from_inference_mode_is_not_given_to_training(cuda, fast_workers):
    batches = iter(prefetching(DataLoader(range(2), num_workers=1)))
    with torch.inference_mode():
        assert next(batches).is_inference()
    assert not next(batches).is_inference()
