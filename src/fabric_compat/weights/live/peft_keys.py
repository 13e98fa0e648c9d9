"""Tell the keys of a base model from those of peft's adapters."""

from __future__ import annotations

import re
from collections.abc import Collection

from torch.nn import Module

from fabric_compat.utils.classes import has_base_named
from fabric_compat.weights.live.transformers_models import unwrap_fully

# What peft puts into the key of a layer that it has wrapped, or has copied to train it.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|token_adapter)(?=\.)")


def map_to_base_keys(model: Module, keys: Collection[str]) -> dict[str, str]:
    """Return the key that each of the model's tensors had before peft wrapped it. Adapters are left out."""
    layer, prefix = unwrap_fully(model), ""
    if not hasattr(layer, "peft_config"):
        return {key: key for key in keys}
    if has_base_named(type(layer), "peft", "PeftModel"):
        prefix = "base_model." if layer.active_peft_config.is_prompt_learning else "base_model.model."
    wrapped = tuple({f"{key.partition('.base_layer.')[0]}." for key in keys if ".base_layer." in key})

    def is_of_adapter(key: str) -> bool:
        return not key.startswith(prefix) or (key.startswith(wrapped) and key.split(".")[-2] != "base_layer")

    return {key: _WRAPPERS.sub("", key).removeprefix(prefix) for key in keys if not is_of_adapter(key)}


def check_adapters_ignore_weights(model: Module) -> None:
    """Refuse to load weights below an adapter that has computed its own from the weights that were there before."""
    for config in getattr(unwrap_fully(model), "peft_config", {}).values():
        start = getattr(config, "init_lora_weights", True)
        if getattr(config, "use_dora", False) or start not in (True, False, "gaussian", "orthogonal"):
            raise ValueError(
                "This adapter starts from the weights that the model had when peft wrapped it (DoRA, PiSSA and the "
                "like). Load the weights before `get_peft_model`, or use `setup_pretrained` with `adapt=`."
            )
