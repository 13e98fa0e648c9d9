"""Every private name of Lightning and torch that we import. `tests/test_private_names.py` pins them."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from operator import attrgetter
from subprocess import Popen
from typing import Any

import torch
from lightning.fabric.fabric import Fabric
from lightning.fabric.strategies import Strategy
from lightning.fabric.strategies.deepspeed import _validate_device_index_selection as refuse_skipped_devices
from lightning.fabric.strategies.launchers.multiprocessing import _check_bad_cuda_fork as refuse_bad_fork
from lightning.fabric.strategies.launchers.multiprocessing import _check_missing_main_guard as refuse_missing_main_guard
from lightning.fabric.strategies.launchers.multiprocessing import _GlobalStateSnapshot as GlobalState
from lightning.fabric.strategies.launchers.subprocess_script import _SubprocessScriptLauncher as ScriptLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl as BackwardSyncControl
from lightning.fabric.strategies.strategy import _Sharded as Sharded
from lightning.fabric.utilities.data import _replace_dunder_methods as recording_arguments
from lightning.fabric.utilities.data import _update_dataloader as rebuild_loader
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin as DeviceDtypeMixin
from lightning.fabric.utilities.device_dtype_mixin import _update_properties as update_device_properties
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed as share_out_threads
from lightning.fabric.utilities.imports import _IS_INTERACTIVE as IS_INTERACTIVE
from lightning.fabric.wrappers import _LIGHTNING_MODULE_STEP_METHODS as STEP_METHODS
from lightning.fabric.wrappers import _backward_hook as backward_guard
from lightning.fabric.wrappers import _FabricDataLoader as FabricDataLoader
from lightning.fabric.wrappers import _FabricModule as FabricModule
from lightning.fabric.wrappers import _FabricOptimizer as FabricOptimizer
from lightning.fabric.wrappers import _unwrap_compiled as unwrap_compiled
from torch.distributed import distributed_c10d
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened as is_sharded_by_fsdp
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkerIterator

__all__ = [
    "IS_INTERACTIVE",
    "STEP_METHODS",
    "BackwardSyncControl",
    "DeviceDtypeMixin",
    "FabricDataLoader",
    "FabricModule",
    "FabricOptimizer",
    "GlobalState",
    "HeldFabric",
    "ScriptLauncher",
    "Sharded",
    "WorkerIterator",
    "default_store",
    "is_sharded_by_fsdp",
    "rebuild_loader",
    "recording_arguments",
    "refuse_bad_fork",
    "refuse_missing_main_guard",
    "refuse_skipped_devices",
    "share_out_threads",
    "unwrap_compiled",
    "update_device_properties",
]


class HeldFabric(Fabric):
    """The Fabric inside a Lite, with plain names for the state that Lite has to reach."""

    @property
    def connector(self) -> Any:
        return self._connector

    @property
    def callbacks(self) -> list[Any]:
        return self._callbacks

    @property
    def models_set_up(self) -> int:
        return self._models_setup

    def count_model(self) -> None:
        self._models_setup += 1

    def mark_launched(self) -> None:
        self._launched = True

    def require_launched(self) -> None:
        self._validate_launched()

    def require_separate_optimizer_setup(self, optimizers: Any) -> None:
        self._validate_setup_optimizers(optimizers)


def update_standalone_properties(root: torch.nn.Module, **properties: Any) -> None:
    """Set `device` or `dtype` on the modules from `pytorch_lightning`, whose base class `lightning` does not know."""
    if (mixins := sys.modules.get("lightning_fabric.utilities.device_dtype_mixin")) is not None:
        mixins._update_properties(root, **properties)


def add_missing_hook_tables(optimizer: object) -> None:
    """Add what `Optimizer.__init__` has created since torch 2, to an optimizer that never calls it."""
    for event in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{event}_pre_hooks", f"_optimizer_{event}_post_hooks"):
            if isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, name):
                vars(optimizer)[name] = OrderedDict()


def start_method(strategy: Strategy) -> str | None:
    """How the strategy starts its processes: "popen", "spawn", "fork", ..., or `None` if it needs none."""
    if strategy.launcher is None:
        return None
    return getattr(strategy.launcher, "_start_method", "popen")


def start_child_scripts(launcher: Any) -> list[Popen[bytes]]:
    launcher._call_children_scripts()
    return list(launcher.procs)


def collective_timeout(strategy: Strategy) -> timedelta:
    return getattr(strategy, "_timeout", None) or timedelta(minutes=30)


def collectives_entered() -> int:
    """How many collectives this rank has begun, in the process groups that span all ranks."""
    world = distributed_c10d._world
    try:
        sizes = {group: len(ranks) for group, ranks in list(world.pg_group_ranks.items())}
        groups: list[Any] = [group for group, size in sizes.items() if size == max(sizes.values())]
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:  # A backend that does not count.
        return 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(function: Callable[[], None]) -> None:
    """From a hook, have `function` called when the backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def start_fsdp(root: Any) -> None:
    """FSDP takes the first module that is called for the root, unless it is told."""
    root._get_fsdp_state()._lazy_init()


def intercept(clipping_function: Any, interceptor: Callable[..., Any]) -> None:
    """Have `interceptor(original, ...)` answer for one of torch's, also where a program has imported it by name."""
    (cell,) = clipping_function.__closure__
    cell.cell_contents = partial(interceptor, cell.cell_contents)


def intercept_sharded(dtensor_class: Any, name: str, interceptor: Callable[..., Any]) -> None:
    """Have `interceptor(name, operator, ...)` answer for an ATen operator on DTensors. It may call that operator."""

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        handlers = dtensor_class._op_dispatcher._custom_op_handlers
        del handlers[operator]
        try:
            return interceptor(name, operator, *args, **kwargs)
        finally:
            handlers[operator] = handle

    dtensor_class._op_dispatcher._custom_op_handlers[attrgetter(name)(torch.ops.aten)] = handle


def set_default_backend(strategy: Strategy, backend: str) -> bool:
    """Choose the process group's backend, unless the strategy has none or has chosen. Return whether it took."""
    if getattr(strategy, "_process_group_backend", "none") is not None:
        return False
    vars(strategy)["_process_group_backend"] = backend
    return True


def hand_over_unscaled(scaler: Any, source: object, target: object) -> bool:
    """If `scaler.unscale_(source)` was called, make it count for `target`. Return whether it was."""
    states = getattr(scaler, "_per_optimizer_states", {})
    if id(source) not in states:
        return False
    states[id(target)] = states.pop(id(source))
    return True


# Its "_in_fabric_backward" is what `backward_guard` looks at.
WRAPPER_GLOBALS = backward_guard.__globals__
_GUARD = partial(backward_guard, True)
# A node can share the hooks of any tensor, which costs a fraction of `register_hook`.
_GUARDED = torch.empty(0, device="cpu")
_GUARDED._backward_hooks = {0: _GUARD}


def guard_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Have a backward pass through `tensor` fail unless Lite's or Fabric's `backward` has started it."""
    node: Any = None if torch.compiler.is_compiling() else tensor.grad_fn
    if node is not None and type(tensor) is torch.Tensor and tensor.output_nr == 0:
        node._register_hook_dict(_GUARDED)
    elif tensor.requires_grad:
        tensor.register_hook(_GUARD)  # type: ignore[no-untyped-call]
    return tensor


def replace_result_queue(iterator: WorkerIterator, wrapper_class: type[Any]) -> Any:
    """Have a loader's iterator read its workers' results through a wrapper. Return the wrapper, which is made once."""
    if not isinstance(iterator._data_queue, wrapper_class):
        iterator._data_queue = wrapper_class(iterator._data_queue)
    return iterator._data_queue


def next_result(iterator: WorkerIterator, unread: dict[int, Any]) -> Any:
    """The result that is due next, from those that came too early for the iterator or from those it has yet to read."""
    _, *early = iterator._task_info.get(iterator._rcvd_idx, (None,))
    return early[0] if early else unread.get(iterator._rcvd_idx)


def is_compiled(model: torch.nn.Module) -> bool:
    return isinstance(model, torch._dynamo.OptimizedModule) or model._compiled_call_impl is not None
