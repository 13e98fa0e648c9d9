"""The private parts of `fully_shard` through which a unit's collectives are watched, and joined from outside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
from torch.nn import Module

from fabric_compat.utils.tree import leaves


def _get_state(module: Module) -> Any:
    return module._get_fsdp_state()  # type: ignore[operator]


def initialize_root(root: Module) -> None:
    """Initialize `root` as the root of FSDP. Otherwise FSDP takes the first module that is called for the root."""
    with _leave_inference_mode():
        _get_state(root)._lazy_init()


def call_before_backward(module: Module, function: Callable[[], None]) -> None:
    """Call `function` whenever a gradient reaches an output of the module, before FSDP reacts to it."""
    state = _get_state(module)
    state._pre_backward = partial(_call_both, function, state._pre_backward)


def _call_both(first: Callable[[], None], second: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    first()
    return second(gradient)


def gather_before_gradient_of(module: Module, tensor: Tensor) -> None:
    """Treat a tensor as one more output of the module."""
    tensor.register_hook(_get_state(module)._pre_backward)  # type: ignore[no-untyped-call]


@contextmanager
def _leave_inference_mode() -> Iterator[None]:
    """FSDP keeps the tensors that it makes for its first gather, and training could not change inference tensors."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def has_own_weights(module: Module) -> bool:
    return _get_state(module)._fsdp_param_group is not None


@contextmanager
def _set_temporarily(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class WeightGroup:
    """The weights that FSDP gathers together. A subclass overrides the two methods that announce its collectives."""

    def __init__(self, module: Module, *, keeps_writes: bool) -> None:
        """With `keeps_writes`, what a forward pass writes to the gathered weights is copied to the shards."""
        self._keeps_writes, self._is_newly_gathered = keeps_writes, False
        self._group = group = _get_state(module)._fsdp_param_group
        self._unshard, self._post_backward, self._reshard = group.unshard, group.post_backward, group.reshard
        group.unshard, group.post_backward, group.reshard = self._on_unshard, self._on_post_backward, self._on_reshard
        group._register_post_backward_hook = partial(_leave_unused_inputs_alone, group._register_post_backward_hook)
        group.wait_for_unshard = _leave_inference_mode()(group.wait_for_unshard)
        self._unshard = _leave_inference_mode()(self._unshard)
        # On a CPU nothing overlaps, so the buffers that FSDP fills early or frees late would only take memory.
        self._overlaps = group.device.type != "cpu"
        if not self._overlaps:
            group._backward_prefetch = lambda: None
        # While this is set, gathered weights are not freed.
        self.is_held = False

    def before_gather(self) -> None:
        """Called just before this rank gathers the weights for its own use."""

    def before_reduction(self) -> None:
        """Called just before this rank reduces gradients of its own."""

    @property
    def weights(self) -> list[Tensor]:
        return [param.sharded_param for param in self._group.fsdp_params]

    @property
    def gathered_weights(self) -> list[Tensor]:
        return [param.unsharded_param for param in self._group.fsdp_params] if self._was_ever_gathered else []

    @property
    def _was_ever_gathered(self) -> bool:
        return hasattr(self._group.fsdp_params[0], "_unsharded_param")

    def keep_full_precision(self, weights: Collection[Tensor]) -> None:
        """Exempt these weights from the policy's `param_dtype`. Call this before the first forward pass."""
        for param in self._group.fsdp_params:
            if param.sharded_param in weights:
                param.init_dtype_attrs = partial(_init_without_cast, param.init_dtype_attrs)

    def refresh(self, weight: Tensor) -> None:
        """Make FSDP gather from the local tensor that `weight` has now."""
        self._group._to_sharded()
        next(param for param in self._group.fsdp_params if param.sharded_param is weight).reset_sharded_param()

    def find_rebound_weight(self) -> Tensor | None:
        """Return a weight whose gathered copy the program has given other memory, which FSDP would never update."""
        for param in self._group.fsdp_params if self._group.is_unsharded else ():
            if not param.is_dtensor and param.unsharded_param.data_ptr() != param.all_gather_outputs[0].data_ptr():
                return param.sharded_param if param.unsharded_param.numel() else None
        return None

    def _on_unshard(self, async_op: bool = False) -> None:
        if self._group._all_gather_result is None and not self._group.is_unsharded:
            self.before_gather()
            self._is_newly_gathered = self._group._training_state is TrainingState.FORWARD
        self._unshard(async_op)

    def _on_reshard(self) -> None:
        if self._keeps_writes and self._group.is_unsharded:
            self._write_back()
        if not self.is_held:
            self._reshard()
        if not self._overlaps:
            self._group.comm_ctx.all_gather_state = None

    def _write_back(self) -> None:
        """Keep what the module has done to its weights through `.data`, as a masked or a max-norm layer does.

        An older copy is not written back, because the shard may have changed since it was gathered.
        """
        info, is_new = self._group.mesh_info, self._is_newly_gathered
        self._is_newly_gathered = False
        with _leave_inference_mode():
            for param in self._group.fsdp_params:
                if param.is_dtensor or not param.unsharded_param.numel():
                    continue
                gathered, buffer = param.unsharded_param, param.all_gather_outputs[0]
                if is_rebound := gathered.data_ptr() != buffer.data_ptr():
                    gathered.data = buffer.data[: gathered.numel()].view(gathered.shape).copy_(gathered.data)
                shard, dim = param.sharded_param._local_tensor.data, param.fsdp_placement.dim
                if shard.numel() and (is_rebound or (is_new and gathered.dtype is shard.dtype)):
                    start = info.shard_mesh_rank * param.padded_sharded_param_size[dim]
                    shard.copy_(gathered.data.narrow(dim, start, shard.shape[dim]))

    def _on_post_backward(self, *_: object) -> None:
        if not self._was_ever_gathered:
            return
        if self._group.reduce_grads and any(map(_has_gradient, self._group.fsdp_params)):
            self.before_reduction()
        self._post_backward()
        if not self._overlaps:  # torch 2.9 keeps one such buffer, and later releases a list.
            vars(self._group.comm_ctx).update(reduce_scatter_state=None, reduce_scatter_states=[])

    def finish_backward(self) -> None:
        """Reduce the gradients that FSDP has passed over, and free the weights that it has left gathered."""
        group = self._group
        if group.is_unsharded or (self._was_ever_gathered and any(map(_has_gradient, group.fsdp_params))):
            with _set_temporarily(group, _training_state=TrainingState.IDLE):
                self._on_post_backward()
            self.wait_for_reduction()

    def complete_gradients(self) -> list[bool | None]:
        """Give each trained weight a gradient of one dtype, because FSDP reduces only those that exist.

        Returns:
            For each weight, whether it had a gradient. It is `None` for a frozen weight.
        """
        found: list[bool | None] = []
        for param in self._group.fsdp_params:
            param.accumulate_unsharded_grad_if_needed()
            param.to_accumulated_grad_if_needed()
            found.append(_has_gradient(param) or (False if param.sharded_param.requires_grad else None))
            if found[-1] is False:
                param.unsharded_accumulated_grad = torch.zeros_like(param.unsharded_param, dtype=param.reduce_dtype)
        return found

    def join_gather(self) -> None:
        """Send this rank's shards to ranks that gather them, and leave the weights here as they are."""
        group = self._group
        with ExitStack() as stack:
            # An idle group uses the current stream, so its result can be dropped at once.
            idle = {"_training_state": TrainingState.IDLE, "_sharded_state": ShardedState.SHARDED}
            stack.enter_context(_set_temporarily(group, _all_gather_result=None, **idle))
            for param in group.fsdp_params:
                stack.enter_context(_set_temporarily(param, sharded_state=ShardedState.SHARDED))
            self._unshard(False)
            if not self._was_ever_gathered:  # The gathered weights hold the gradients of `join_reduction`.
                group.wait_for_unshard()
                group._to_sharded()

    def join_reduction(self) -> None:
        """Reduce the gradients as they are now, and leave the weights as they are."""
        changes = {"reduce_grads": True, "reshard_after_backward": False, "_training_state": TrainingState.IDLE}
        with _set_temporarily(self._group, **changes):
            self._post_backward()

    def wait_for_reduction(self) -> None:
        self._group.finalize_backward()


def _leave_unused_inputs_alone(register: Callable[..., object], *arguments: object) -> object:
    """Keep FSDP from giving zeros to an input that its unit did not use. A weight would then decay."""
    result = register(*arguments)
    for leaf in leaves(result):
        if type(node := getattr(leaf, "grad_fn", None)).__name__ == "RegisterPostBackwardFunctionBackward":
            node.set_materialize_grads(False)  # type: ignore[union-attr]
            break
    return result


def _init_without_cast(initialize: Callable[[object], None], policy: MixedPrecisionPolicy) -> None:
    initialize(replace(policy, param_dtype=None))


def _has_gradient(param: FSDPParam) -> bool:
    return param.unsharded_accumulated_grad is not None or param.unsharded_param.grad is not None
