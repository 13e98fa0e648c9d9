"""Find the transformers model inside a wrapper, and build models of its kind without memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch.nn import Module

from fabric_compat.strategies.deepspeed.weights import suspend_partitioning
from fabric_compat.strategies.deferred.recording import record_construction
from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.extras import make_missing_error
from fabric_compat.utils.rng import GLOBAL_GENERATORS, preserve_states
from fabric_compat.weights.live.targets import unwrap

# transformers has no usable types for its models, their classes and their configs.
PreTrained = Any


def import_library(name: str, needed_for: str) -> PreTrained:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise make_missing_error(f"{needed_for} needs {name}", name, "transformers") from None


def unwrap_fully(model: Module) -> PreTrained:
    """Return the user's own model, also from inside FSDP."""
    layer: PreTrained = unwrap(model)
    return unwrap_fully(layer.module) if is_fsdp(layer) else layer


def find_transformers_model(model: Module) -> PreTrained | None:
    """Return the transformers model that `model` is, or that peft has wrapped in it."""
    layer = unwrap_fully(model)
    if has_base_named(type(layer), "peft", "PeftModel"):
        layer = unwrap_fully(layer.get_base_model())
    return layer if has_base_named(type(layer), "transformers", "PreTrainedModel") else None


@contextmanager
def build_aside() -> Iterator[None]:
    """Build a helper model in the block without a trace on this rank, since the other ranks may not build it."""
    with suspend_partitioning(), preserve_states(GLOBAL_GENERATORS):
        yield


def build_empty(model_class: PreTrained, config: PreTrained) -> PreTrained:
    with build_aside(), record_construction(torch.device("cpu")):
        return model_class(copy.deepcopy(config))


def build_twin(model: PreTrained) -> PreTrained | None:
    """Return an empty model of the stock class that `model` has or extends, with none of the changes of sharding."""
    for cls in type(model).__mro__:
        is_stock = cls.__module__.startswith("transformers.models.") and "__init__" in vars(cls)
        if is_stock and not cls.__name__.endswith("PreTrainedModel"):
            return build_empty(cls, model.config)
    return None
