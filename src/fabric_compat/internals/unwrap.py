"""Find the user's model inside the wrappers of Lite, Fabric, DDP and `torch.compile`."""

from __future__ import annotations

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.utils.classes import has_base_named

# The children under which `torch.compile`, activation checkpointing and Fabric keep the module that they wrap.
_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")


class ParallelWrapper(Module):
    """The base of our own counterparts of DDP's wrapper, so that they can be recognized without importing them."""

    module: Module


def is_lite_module(model: object) -> bool:
    """Return whether `Lite.setup` has returned this model."""
    return hasattr(type(model), "_lite_weights_owner")


def is_deepspeed_engine(model: object) -> bool:
    return has_base_named(type(model), "deepspeed", "DeepSpeedEngine")


def unwrap_data_parallel(model: Module) -> Module:
    """Remove one `DistributedDataParallel` or `DataParallel`, if the model is one."""
    return model.module if isinstance(model, (DistributedDataParallel, DataParallel)) else model


def unwrap_for_state_dict(model: Module) -> Module:
    """Return the module whose `state_dict` has the keys of the user's model.

    The search stops at FSDP, which gathers the state itself, and at a stock DeepSpeed engine, which the caller should
    reject after testing the result with `is_deepspeed_engine`.
    """
    if is_lite_module(model):
        return unwrap_for_state_dict(_get_weights_owner(model))
    if has_base_named(type(model), "fabric", "_FabricModule"):
        return unwrap_for_state_dict(model.get_submodule("_forward_module"))
    if isinstance(model, (DistributedDataParallel, DataParallel, ParallelWrapper)):
        return unwrap_for_state_dict(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap_for_state_dict(compiled)


def unwrap_layer(layer: Module) -> Module:
    """Return the module whose own children and parameters have the user's names, for a walk layer by layer.

    This also removes the wrapper of activation checkpointing. It stops at FSDP and at a stock DeepSpeed engine, as
    `unwrap_for_state_dict` does.
    """
    if is_lite_module(layer):
        return unwrap_layer(_get_weights_owner(layer))
    if isinstance(layer, (DistributedDataParallel, DataParallel, ParallelWrapper)):
        return unwrap_layer(layer.module)
    for name in _WRAPPED_CHILDREN:
        if (child := layer._modules.get(name)) is not None:
            return unwrap_layer(child)
    return layer


def _get_weights_owner(model: Module) -> Module:
    owner: Module = model._lite_weights_owner()  # type: ignore[operator]
    return owner
