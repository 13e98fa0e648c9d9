"""Count the forward passes that gather sharded weights, to detect one that only some ranks run."""

from __future__ import annotations

from dataclasses import dataclass

from torch.nn import Module

from fabric_compat.internals.torch_distributed import count_collectives


@dataclass(frozen=True)
class ForwardCount:
    count: int = 0
    # How many collectives this rank had entered when its latest forward began.
    began_at: int = 0
    # On a mesh, another rank that must run the same forward. Collectives in a mesh's subgroups are not counted.
    peer: int | None = None


_latest = ForwardCount()
_running: list[tuple[ForwardCount, int]] = []


def get_forward_count() -> ForwardCount:
    return _latest


def is_in_forward() -> bool:
    return bool(_running)


def count_forwards(model: Module) -> None:
    model.register_forward_pre_hook(lambda *_: begin_forward(), prepend=True)
    model.register_forward_hook(lambda *_: end_forward(), always_call=True)


def begin_forward(peer: int | None = None) -> None:
    global _latest
    _running.append((_latest, entered := count_collectives()))
    _latest = ForwardCount(_latest.count + 1, entered, peer)


def end_forward() -> None:
    global _latest
    if _running:
        before, entered = _running.pop()
        # A forward without collectives used only unsharded weights, so one rank may run it alone.
        if _latest.peer is None and count_collectives() == entered:
            _latest = before
