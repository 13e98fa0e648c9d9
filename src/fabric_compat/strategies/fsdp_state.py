"""Gather and shard the full state of an FSDP model and its optimizer. Importing this module does not import FSDP.

`FSDP.state_dict_type` is deprecated, but torch's `get_state_dict` cannot replace it. That function steps an optimizer
that has no state yet, so Adam would count one step too many and reach different weights.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, cast

from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    import torch
    from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType


def is_fsdp(module: object) -> bool:
    """Return whether `module` is a `FullyShardedDataParallel`, which it cannot be unless the program imported that."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


def make_full_state_settings(device_type: str) -> tuple[StateDictType, FullStateDictConfig, FullOptimStateDictConfig]:
    """Return the arguments of `FSDP.state_dict_type` that give every rank the full state, on the CPU."""
    from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType

    offload = device_type != "cpu"  # torch crashes when it offloads from the CPU to the CPU.
    optimizer_config = FullOptimStateDictConfig(offload, rank0_only=False)
    return StateDictType.FULL_STATE_DICT, FullStateDictConfig(offload), optimizer_config


def use_full_state(root: Module) -> AbstractContextManager[object]:
    """Return a context with the full state settings. A model that our `FSDPStrategy` has set up always has them."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    # With CPU offload the parameters are on the CPU, but they are gathered on the GPU.
    settings = make_full_state_settings(cast("torch.device", root.compute_device).type)
    return FullyShardedDataParallel.state_dict_type(root, *settings)


def gather_optimizer_state(root: Module, optimizer: Optimizer) -> StateDict:
    """Return the optimizer's state, keyed by parameter name. Call this on all ranks, with the full state settings."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel.optim_state_dict(root, optimizer)


def shard_optimizer_state(root: Module, optimizer: Optimizer, state: StateDict) -> StateDict:
    """Return this rank's shard of what `gather_optimizer_state` returned, ready for `optimizer.load_state_dict`."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel.optim_state_dict_to_load(root, optimizer, state)
