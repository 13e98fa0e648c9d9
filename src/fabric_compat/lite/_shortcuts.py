"""Detect when the strategy and the precision add nothing to `backward` and `step`, so that both can be skipped."""

from __future__ import annotations

from lightning.fabric.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.fabric.strategies import DeepSpeedStrategy, Strategy

# These add something to the two calls only if they have a scaler.
_PASSIVE = (Precision, DoublePrecision, HalfPrecision, MixedPrecision)
_HOOKS = frozenset({"pre_backward", "backward", "post_backward", "optimizer_step"})


def passive_precision(strategy: Strategy) -> Precision | None:
    """Return the strategy's precision if the classes of both add nothing to the two calls. This is checked once."""
    names = ("backward", "optimizer_step", "precision")
    is_stock = all(getattr(type(strategy), name) is getattr(Strategy, name) for name in names)
    is_passive = is_stock and type(strategy.precision) in _PASSIVE and not isinstance(strategy, DeepSpeedStrategy)
    return strategy.precision if is_passive else None


def adds_nothing(strategy: Strategy, passive: Precision | None) -> bool:
    """Return whether both can be skipped. This is checked in every step, because a program may patch either object."""
    outer = strategy.__dict__
    if passive is None or outer["_precision"] is not passive or "backward" in outer or "optimizer_step" in outer:
        return False
    inner = passive.__dict__
    return not inner or (inner.get("scaler") is None and _HOOKS.isdisjoint(inner))
