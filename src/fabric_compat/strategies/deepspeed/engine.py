"""The type of a `DeepSpeedEngine`. DeepSpeed has no type annotations, so this lists the members that we use."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Engine(Protocol):
    # One of DeepSpeed's ZeRO or mixed precision wrappers, which share no interface, or else `basic_optimizer`.
    optimizer: Any
    basic_optimizer: Optimizer
    lr_scheduler: LRScheduler | None
    device: torch.device
    global_rank: int
    dp_world_size: int
    micro_steps: int
    global_steps: int
    skipped_steps: int
    _backward_prologue: Callable[[], None]
    _backward_epilogue: Callable[[], None]
    _running_engine_backward: bool
    _support_torch_style_backward: bool

    def step(self, **kwargs: object) -> None: ...
    def zero_grad(self) -> None: ...
    def optimizer_name(self) -> str | None: ...
    def fp16_enabled(self) -> bool: ...
    def zero_optimization(self) -> bool: ...
    def zero_use_cpu_optimizer(self) -> bool: ...
    def gradient_accumulation_steps(self) -> int: ...
    def is_gradient_accumulation_boundary(self) -> bool: ...
    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]: ...


class Partition(Protocol):
    """One rank's part of a parameter under stage 3. It is a flat tensor with some more attributes."""

    ds_numel: int
    dtype: torch.dtype
    final_location: str | None

    def detach(self) -> Tensor: ...


class PartitionedParameter(Protocol):
    """The attributes that stage 3 gives a parameter."""

    ds_tensor: Partition
    ds_secondary_tensor: Tensor | None
    ds_shape: torch.Size
    ds_numel: int
    ds_status: Enum
    ds_process_group: ProcessGroup
    dtype: torch.dtype
