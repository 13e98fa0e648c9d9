"""What a registered loader adds to each batch, and how long it takes to resume, beside `StatefulDataLoader`."""

import itertools
import statistics
import tempfile
import time
import warnings

import torch
from _measuring import heading, in_turns, row
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from fabric_compat.checkpoint import Checkpoint

BATCH, BATCHES, ROUNDS = 32, 2000, 9


class OwnSampler:
    """Nothing is known of it, so the generators are watched around each batch."""

    def __iter__(self):
        return iter(range(BATCH * BATCHES))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(BATCH * BATCHES))


LOADERS = {
    "Shuffled": lambda kind: kind(range(BATCH * BATCHES), BATCH, shuffle=True),
    "A sampler of the program's": lambda kind: kind(range(BATCH * BATCHES), BATCH, sampler=OwnSampler()),
    "A stream": lambda kind: kind(Stream(), BATCH),
    "Shuffled, with a worker": lambda kind: kind(range(BATCH * BATCHES), BATCH, True, num_workers=1, collate_fn=len),
}


def time_batch(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return 1e6 * (time.perf_counter() - start) / BATCHES


def report_overhead(name, make, folder):
    loaders = {"plain": make(DataLoader), "ours": make(DataLoader), "theirs": make(StatefulDataLoader)}
    Checkpoint(folder, {"data": loaders["ours"]})
    samples = in_turns({key: lambda loader=loader: time_batch(loader) for key, loader in loaders.items()}, ROUNDS)
    ours, theirs = (statistics.median(map(float.__sub__, samples[key], samples["plain"])) for key in ("ours", "theirs"))
    row(name, f"{statistics.median(samples['plain']):.0f}", f"{ours:+.0f}", f"{theirs:+.0f}")


def report_resuming(position, folder):
    def make(kind):
        return kind(range(BATCH * 60_000), BATCH, shuffle=True, collate_fn=len)

    def time_first_batch(loader):
        start = time.perf_counter()
        next(iter(loader))
        return time.perf_counter() - start

    def resume_ours():
        Checkpoint(folder, {"data": (loader := make(DataLoader))}).restore({})
        return time_first_batch(loader)

    def resume_theirs():
        (loader := make(StatefulDataLoader)).load_state_dict(theirs.state_dict())
        return time_first_batch(loader)

    ours, theirs = make(DataLoader), make(StatefulDataLoader)
    checkpoint = Checkpoint(folder, {"data": ours})
    iterators = [iter(ours), iter(theirs)]
    for batches in iterators:
        list(itertools.islice(batches, position))
    checkpoint.save({})
    ways = {"new": lambda: time_first_batch(make(DataLoader)), "ours": resume_ours, "theirs": resume_theirs}
    new, *resumed = map(statistics.median, in_turns(ways, 5).values())
    row(f"{position:,}", f"{new:.2f} s", *(f"{seconds / new:.2f}x" for seconds in resumed))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        heading("Microseconds for a batch", "`DataLoader`", "Registered", "`StatefulDataLoader`")
        for name, make in LOADERS.items():
            report_overhead(name, make, root)
        print()
        heading("First batch after", "A new epoch", "Registered", "`StatefulDataLoader`")
        for position in (100, 50_000):
            report_resuming(position, f"{root}/{position}")
