"""Counting the forward passes that gather weights. One that only some ranks make would wait for ever."""

from __future__ import annotations

from dataclasses import dataclass

from torch.nn import Module

from fabric_compat.internals.torch_distributed import collectives_entered


@dataclass(frozen=True)
class Passes:
    count: int = 0
    # How many collectives this rank had entered when the last one began.
    began_at: int = 0
    # On a mesh, whose groups are too small for their collectives to be counted, a rank that has to make it too.
    peer: int | None = None


_latest = Passes()
_open: list[tuple[Passes, int]] = []


def get_forward_count() -> Passes:
    return _latest


def is_in_forward() -> bool:
    return bool(_open)


def count_forwards(model: Module) -> None:
    model.register_forward_pre_hook(lambda *_: begin_forward(), prepend=True)
    model.register_forward_hook(lambda *_: end_forward(), always_call=True)


def begin_forward(peer: int | None = None) -> None:
    global _latest
    _open.append((_latest, entered := collectives_entered()))
    _latest = Passes(_latest.count + 1, entered, peer)


def end_forward() -> None:
    global _latest
    if _open:
        before, entered = _open.pop()
        # Small weights stay whole, and any rank may use them alone.
        if _latest.peer is None and collectives_entered() == entered:
            _latest = before
