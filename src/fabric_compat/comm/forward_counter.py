"""Count the forward passes that gather sharded weights, to explain a deadlock in which only some ranks ran one."""

from __future__ import annotations

from torch.nn import Module

_count = 0


def get_forward_count() -> int:
    return _count


def count_forward(*_: object) -> None:
    global _count
    _count += 1


def count_forwards(model: Module) -> None:
    model.register_forward_pre_hook(count_forward, prepend=True)
