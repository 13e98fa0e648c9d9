"""Stage 3 leaves each parameter empty between uses. `state_dict` and `load_state_dict` gather them layer by layer.

The change is to `Module` itself, since every model built inside `run` is partitioned, set up or not. It does nothing
to a layer with whole parameters.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from torch.nn import Module, Parameter

from fabric_compat.comm.rank_monitor import require_all_ranks
from fabric_compat.strategies.base import MODEL_LOADING, MODEL_STATE

ENGINES: weakref.WeakSet[Any] = weakref.WeakSet()
_GATHERED_BY_CALLER = "_ds_z3_gathered_param_context_depth"


def _partitioned(layer: Module) -> dict[str, Parameter]:
    return {name: param for name, param in layer._parameters.items() if param is not None and hasattr(param, "ds_id")}


class _Calls:
    """Tells the first layer of a call from the rest, by an object that torch hands to every layer of one call."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.token: Any = None

    @contextmanager
    def gathering(self, layer: Module, token: object, modifier_rank: int | None) -> Iterator[None]:
        import deepspeed

        needed = [param for param in _partitioned(layer).values() if not getattr(param, _GATHERED_BY_CALLER, 0)]
        if needed and (self.token is None or self.token() is not token):
            require_all_ranks(self.what)
            # Weakly if possible, because a `state_dict` is large. A list cannot be, and is small.
            self.token = (lambda: token) if type(token) in (list, dict) else weakref.ref(token)
            for engine in ENGINES:
                if hasattr(engine.optimizer, "empty_partition_cache"):
                    engine.optimizer.empty_partition_cache()  # A forward pass leaves prefetches under way.
        with deepspeed.zero.GatheredParameters(needed, modifier_rank):
            yield


@cache
def gather_for_state_dicts() -> None:
    stock_save, stock_load = Module._save_to_state_dict, Module._load_from_state_dict
    saves, loads = _Calls(MODEL_STATE), _Calls(MODEL_LOADING)

    @wraps(stock_save)
    def save(self: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if keep_vars:  # The caller wants the parameters themselves.
            stock_save(self, destination, prefix, keep_vars)
            return
        with saves.gathering(self, destination, None):
            stock_save(self, destination, prefix, keep_vars)
            for name in _partitioned(self):
                destination[prefix + name] = destination[prefix + name].to("cpu", copy=True)

    @wraps(stock_load)
    def load(self: Module, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any) -> None:
        with loads.gathering(self, missing, 0):
            stock_load(self, state, prefix, metadata, strict, missing, *rest)

    Module._save_to_state_dict, Module._load_from_state_dict = save, load  # type: ignore[method-assign, assignment]
