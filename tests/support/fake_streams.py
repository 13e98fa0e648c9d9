"""Stand-ins for CUDA's streams, for the tests of `prefetch`."""

import contextlib

import pytest
import torch

from fabric_compat import Lite
from fabric_compat.data import prefetch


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
    monkeypatch.setattr(prefetch, "get_side_stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", fake.on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: fake)
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kwargs: fake.to(*args, **kwargs))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: setattr(tensor, "used_on", stream))
    return fake


def prefetching(loader, **options):
    return OnFakeCard("cpu", prefetch=True).setup_dataloaders(loader, **options)
