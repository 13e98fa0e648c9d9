"""An iteration goes on under another number of ranks or another batch size, with each sample once."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.data.resume.loaders import attach_tracker
from support.loaders import Stream

pytestmark = pytest.mark.filterwarnings("error:A loader does not")
SIZE = 23
# Each makes the sampler of one rank. A single process has no distributed sampler, as after `setup_dataloaders`.
SAMPLERS = {
    "shuffled": lambda count, rank: (
        DistributedSampler(range(SIZE), count, rank) if count > 1 else RandomSampler(range(SIZE))
    ),
    "in order": lambda count, rank: (
        DistributedSampler(range(SIZE), count, rank, False) if count > 1 else SequentialSampler(range(SIZE))
    ),
    "wrapped": lambda count, rank: (
        DistributedSamplerWrapper(SubsetRandomSampler(range(SIZE)), count, rank, shuffle=False)
        if count > 1
        else SubsetRandomSampler(range(SIZE))
    ),
}


def run_ranks(kind, count, batch_size, steps, saved):
    """Play each rank in turn. Return the samples in the order of all ranks, and what rank 0 would save."""
    by_rank, states = [], []
    for rank in range(count):
        torch.manual_seed(0 if saved is None else 1)
        tracker = attach_tracker(loader := DataLoader(range(SIZE), batch_size, sampler=SAMPLERS[kind](count, rank)), "")
        if saved is not None:
            tracker.load_state_dict(tracker.adapt_state(saved[0], (saved[1], count)))
        batches = iter(loader)
        by_rank.append([sample for batch in itertools.islice(batches, steps) for sample in batch.tolist()])
        states.append(tracker.state_dict())
    return [sample for row in zip(*by_rank, strict=True) for sample in row], (states[0], count)


SPLITS = st.tuples(st.integers(1, 3), st.integers(1, 2))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.sampled_from(list(SAMPLERS)), st.lists(SPLITS, min_size=2, max_size=3), st.integers(0, 1))
def test_the_samples_come_in_the_order_of_the_uninterrupted_iteration(kind, splits, later_steps):
    expected, _ = run_ranks(kind, *splits[0], None, None)
    seen, saved = [], None
    for split, steps in zip(splits, [*[2, later_steps][: len(splits) - 1], None], strict=True):
        samples, saved = run_ranks(kind, *split, steps, saved)
        seen += samples
    assert seen[:SIZE] == expected[:SIZE]
    assert len(seen) - SIZE < splits[-1][0], "only the last step is padded"


@pytest.mark.parametrize("has_generator", [False, True])
def test_another_batch_size_continues_and_can_be_interrupted_again(tmp_path, has_generator):
    def read(batch_size, steps, folder="run"):
        """Without `steps`, read the rest of the epoch and the next one, and draw a number."""
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0) if has_generator else None
        loader = DataLoader(range(SIZE), batch_size, shuffle=True, generator=generator)
        (checkpoint := Checkpoint(tmp_path / folder, {"data": loader})).restore_or_initialize({})
        batches = iter(loader)
        seen = torch.cat(list(itertools.islice(batches, steps))).tolist()
        checkpoint.save({})
        return seen if steps else [*seen, *torch.cat(list(loader)).tolist(), torch.rand(()).item()]

    assert read(2, 3) + read(5, 1) + read(3, 1) + read(3, None) == read(1, None, "whole")


def test_a_stream_starts_again_with_another_batch_size(tmp_path):
    checkpoint, batches = Checkpoint(tmp_path, {"data": (loader := DataLoader(Stream(), 2))}), iter(loader)
    next(batches), checkpoint.save({})
    with pytest.warns(RuntimeWarning, match=r"\(batch_size was 2\), which starts its iteration again"):
        Checkpoint(tmp_path, {"data": (loader := DataLoader(Stream()))}).restore({})
    assert len(list(loader)) == 3
