"""Let peft merge its adapters into weights that are sharded, or refuse where it would silently merge nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NoReturn

from torch.nn import Module

from fabric_compat.utils.classes import has_base_named

Context = Callable[[Module], AbstractContextManager[None]]


def wrap_merging(model: Module, context: Context) -> None:
    """Run `merge` and `unmerge` of each layer with an adapter inside `context(layer)`."""
    for layer in model.modules():
        if has_base_named(type(layer), "peft", "BaseTunerLayer"):
            for name in ("merge", "unmerge"):
                vars(layer)[name] = partial(_call_in_context, context, layer, name)


def _call_in_context(context: Context, layer: Module, name: str, *args: object, **kwargs: object) -> object:
    with context(layer):
        return getattr(type(layer), name)(layer, *args, **kwargs)


def refuse_merging(layer: Module) -> NoReturn:
    raise RuntimeError(
        "peft cannot merge adapters into weights that FSDP or stage 3 of DeepSpeed has sharded. Save the adapter with "
        "`save_pretrained`, and pass its folder to `export_hf_safetensors` as `adapter=`."
    )
