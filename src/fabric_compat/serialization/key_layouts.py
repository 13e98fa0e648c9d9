"""The key layouts in which the old wrappers wrote a `state_dict`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

from torch.nn import Module

from fabric_compat.config.releases import KEY_PREFIXES, WRAPPER_CHILDREN
from fabric_compat.internals.fabric_wrappers import _FabricModule

_WRAPPER_PREFIXES = tuple(f"{child}." for child in WRAPPER_CHILDREN)


def find_prefix(state: Mapping[str, object], model: Module) -> str:
    """Return the prefix under which most keys name a tensor of `model`, which may have a child named `module`."""
    keys = [key for key in state if isinstance(key, str)]
    if not any(key.startswith(_WRAPPER_PREFIXES) for key in keys):
        return ""
    return max(
        KEY_PREFIXES,
        key=lambda prefix: sum(_has_tensor(model, key[len(prefix) :]) for key in keys if key.startswith(prefix)),
    )


def _has_tensor(module: Module, key: str) -> bool:
    name, dot, rest = key.partition(".")
    if isinstance(module, _FabricModule):
        return True
    if not dot:
        return name in module._parameters or name in module._buffers
    child = module._modules.get(name)
    return child is not None and _has_tensor(child, rest)


def remove_prefix(state: Mapping[str, object], prefix: str) -> Mapping[str, object]:
    """Return the model's own keys. A key that belongs to no layout is kept, for `strict` to report."""
    if not prefix:
        return state
    # 1.7 wrote every tensor twice.
    duplicate_prefix = "_forward_module." if prefix == "_original_module." else "_original_module."
    plain = OrderedDict(
        (key.removeprefix(prefix), value) for key, value in state.items() if not key.startswith(duplicate_prefix)
    )
    if (metadata := getattr(state, "_metadata", None)) is not None:
        dotted = {f"{key}.": value for key, value in metadata.items()}
        vars(plain)["_metadata"] = {
            key[len(prefix) : -1]: value for key, value in dotted.items() if key.startswith(prefix)
        }
    return plain
