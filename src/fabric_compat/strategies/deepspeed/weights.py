"""Make `state_dict` and `load_state_dict` gather parameters layer by layer under ZeRO stage 3.

Stage 3 leaves each parameter empty between uses. The patch is on `Module` itself, because every model that is built
inside `run` is partitioned, even if it is never set up. Layers with full parameters are unaffected.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps

from torch.nn import Module, Parameter

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.strategies.base import MODEL_LOADING, MODEL_STATE
from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.utils import patches
from fabric_compat.utils.types import StateDict

ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
_GATHERED_BY_CALLER = "_ds_z3_gathered_param_context_depth"


def _find_partitioned(layer: Module) -> dict[str, Parameter]:
    return {name: param for name, param in layer._parameters.items() if param is not None and hasattr(param, "ds_id")}


class _LayerGatherer:
    """Gathers the layers of one `state_dict` or `load_state_dict` call.

    It recognizes the first layer of a call by `token`, an object that torch passes to every layer of that call.
    """

    def __init__(self, what: str) -> None:
        self.what = what
        self.token: Callable[[], object] | None = None

    @contextmanager
    def gather(self, layer: Module, token: object, modifier_rank: int | None) -> Iterator[None]:
        import deepspeed

        needed = [param for param in _find_partitioned(layer).values() if not getattr(param, _GATHERED_BY_CALLER, 0)]
        if needed and (self.token is None or self.token() is not token):
            require_all_ranks(self.what)
            # Hold a `state_dict` weakly, because it is large. Plain lists and dicts have no weak references.
            self.token = (lambda: token) if type(token) in (list, dict) else weakref.ref(token)
            for engine in ENGINES:
                if hasattr(engine.optimizer, "empty_partition_cache"):
                    engine.optimizer.empty_partition_cache()  # A forward pass leaves prefetches under way.
        with deepspeed.zero.GatheredParameters(needed, modifier_rank):
            yield


@cache
def gather_for_state_dicts() -> None:
    original_save, original_load = Module._save_to_state_dict, Module._load_from_state_dict
    saves, loads = _LayerGatherer(MODEL_STATE), _LayerGatherer(MODEL_LOADING)

    @wraps(original_save)
    def save(self: Module, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        if keep_vars:  # The caller wants the parameters themselves.
            original_save(self, destination, prefix, keep_vars)
            return
        with saves.gather(self, destination, None):
            original_save(self, destination, prefix, keep_vars)
            for name in _find_partitioned(self):
                destination[prefix + name] = destination[prefix + name].to("cpu", copy=True)

    @wraps(original_load)
    def load(
        self: Module, state: StateDict, prefix: str, metadata: object, strict: bool, missing: object, *rest: object
    ) -> None:
        with loads.gather(self, missing, 0):
            original_load(self, state, prefix, metadata, strict, missing, *rest)

    patches.DEEPSPEED_STATE_DICT.set_attribute(Module, "_save_to_state_dict", save)
    patches.DEEPSPEED_STATE_DICT.set_attribute(Module, "_load_from_state_dict", load)
