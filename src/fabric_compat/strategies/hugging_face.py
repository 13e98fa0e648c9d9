"""Make peft's and transformers' own methods work on a sharded model, or refuse where they would silently go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NoReturn

from torch.nn import Module

from fabric_compat.strategies.base import keep_shards
from fabric_compat.utils.classes import has_base_named

Context = Callable[[Module], AbstractContextManager[None]]


def wrap_adapter_methods(model: Module, merging: Context) -> None:
    """Run `merge` and `unmerge` of each adapter inside `merging(layer)`, and let one rank save the adapters."""
    for layer in model.modules():
        if has_base_named(type(layer), "peft", "BaseTunerLayer"):
            for name in ("merge", "unmerge"):
                vars(layer)[name] = partial(_call_in_context, merging, layer, name)
        elif has_base_named(type(layer), "peft", "AuxiliaryTrainingWrapper"):
            vars(layer)["adapter_state_dict"] = partial(_call_in_context, _gather_nothing, layer, "adapter_state_dict")


def _call_in_context(context: Context, layer: Module, name: str, *args: object, **kwargs: object) -> object:
    with context(layer):
        return getattr(type(layer), name)(layer, *args, **kwargs)


@contextmanager
def _gather_nothing(wrapper: Module) -> Iterator[None]:
    """peft calls `state_dict` on the layers that it trains whole, but only reads the keys."""
    layers = list(wrapper.modules())
    for layer in layers:
        vars(layer)["state_dict"] = partial(_get_state_with_parameters, layer)
    try:
        with keep_shards():
            yield
    finally:
        for layer in layers:
            del vars(layer)["state_dict"]


def _get_state_with_parameters(layer: Module, *args: object, **kwargs: object) -> object:
    return type(layer).state_dict(layer, *args, **{**kwargs, "keep_vars": True})  # type: ignore[call-overload]


def refuse_merging(layer: Module) -> NoReturn:
    raise RuntimeError(
        "peft cannot merge adapters into weights that FSDP or stage 3 of DeepSpeed has sharded. Save the adapter with "
        "`save_pretrained`, and pass its folder to `export_hf_safetensors` as `adapter=`."
    )


def save_through_wrapper(model: Module, wrapper: Module) -> None:
    """Make the model's `save_pretrained` take the whole weights from FSDP's wrapper. It would write its shards."""
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = partial(_save_whole_weights, model, wrapper)


def _save_whole_weights(model: Module, wrapper: Module, *args: object, **kwargs: object) -> object:
    if kwargs.get("state_dict") is None:
        kwargs["state_dict"] = wrapper.state_dict()
    return type(model).save_pretrained(model, *args, **kwargs)  # type: ignore[attr-defined]
