"""Counting the forward passes that gather weights. One that only some ranks make would wait for ever."""

from __future__ import annotations

from dataclasses import dataclass

from torch.nn import Module

from fabric_compat.engines._private import collectives_entered


@dataclass(frozen=True)
class Passes:
    count: int = 0
    # How many collectives this rank had entered when the last one began.
    began_at: int = 0


_latest = Passes()
_open: list[tuple[Passes, int]] = []


def forward_passes() -> Passes:
    return _latest


def count_forward_passes(model: Module) -> None:
    model.register_forward_pre_hook(_begin, prepend=True)
    model.register_forward_hook(_end, always_call=True)


def _begin(*_: object) -> None:
    global _latest
    _open.append((_latest, entered := collectives_entered()))
    _latest = Passes(_latest.count + 1, entered)


def _end(*_: object) -> None:
    global _latest
    if _open:
        before, entered = _open.pop()
        if collectives_entered() == entered:  # Small weights stay whole, and any rank may use them alone.
            _latest = before
