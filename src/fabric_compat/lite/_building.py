"""Build models: the context of `init_module`, and the model of `setup_pretrained`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.nn import Module

from fabric_compat.lite._state import LiteState
from fabric_compat.strategies.base import ShardedStrategy
from fabric_compat.strategies.deferred.materializing import KeepInitializers, materialize_model
from fabric_compat.utils.types import Kwargs

T = TypeVar("T")
ModelFunction = Callable[[Any], T]


def _materializes_models(state: LiteState) -> bool:
    return isinstance(state.strategy, ShardedStrategy) and state.strategy.materializes_models


@contextmanager
def make_init_context(state: LiteState, empty_init: bool | None) -> Iterator[None]:
    is_skipping = empty_init and not _materializes_models(state) and not getattr(state.strategy, "zero_stage_3", False)
    with state.fabric.init_module(empty_init), KeepInitializers() if is_skipping else nullcontext():
        yield


def build_model(
    state: LiteState, model_class: type, source: object, adapt: ModelFunction[Module] | None, options: Kwargs
) -> Module:
    """Return a pretrained model for `setup`. It is on the meta device if the strategy can fill it shard by shard."""
    from fabric_compat.weights.live.pretrained import build_pretrained

    state.fabric.require_launched()
    # The weights stay in fp32 under mixed precision, also where the strategy would cast them itself.
    dtype = _TRUE_DTYPES.get(state.strategy.precision.precision, torch.float32)
    model = build_pretrained(model_class, source, adapt, {"dtype": dtype, **options}, state.strategy.root_device)
    if not _materializes_models(state):
        materialize_model(model, torch.device("cpu"))
    return model


_TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
