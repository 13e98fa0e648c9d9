"""Convert a DeepSpeed optimizer's state to and from the plain optimizer's layout, which loads at any stage and size.

DeepSpeed's own state goes where a plain optimizer carries it along: the fp32 master weights into each parameter's
state, and the counters and the loss scale into the first group.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.strategies.deepspeed.masters import Fragment, get_full_shape, locate_fragments
from fabric_compat.strategies.parameters import check_group_sizes
from fabric_compat.strategies.shards import Shard, UnreadTensor
from fabric_compat.utils.types import StateDict

STATE_FORMAT = 1
MASTER_KEY = "fp32_weight"
ENGINE_KEY = "deepspeed"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# The optimizer's groups, each with the parameters that it had before DeepSpeed replaced them by masters.
Layout = Sequence[tuple[StateDict, Sequence[Tensor]]]


def _get_scaler(engine: Engine) -> object:
    zero = engine.optimizer
    return getattr(zero, "loss_scale_config", None) or getattr(zero, "loss_scaler", None)


def get_loss_scale(engine: Engine) -> float:
    return float(getattr(_get_scaler(engine), "cur_scale", 1.0))


def _is_per_value(key: str, value: object, size: int) -> bool:
    if not isinstance(value, Tensor) or key == "step" or value.numel() == 1 != size:
        return False
    if value.numel() != size:
        raise NotImplementedError(f"The optimizer's {key!r} has no value for each weight, so ZeRO cannot shard it.")
    return True


def get_full_state(engine: Engine, layout: Layout, *, gathers: bool) -> dict[str, object]:
    """Return the full state, with gathered tensors or with a `Shard` for each. Gathering needs every rank."""
    base = engine.basic_optimizer
    weights = [weight for _, members in layout for weight in members]
    if engine.optimizer is base:
        state = {index: base.state[weight] for index, weight in enumerate(weights) if weight in base.state}
    else:
        by_weight = locate_fragments(engine)
        found = {
            index: _get_parameter_state(engine, weight, by_weight[weight], gathers)
            for index, weight in enumerate(weights)
            if weight in by_weight
        }
        state = {index: param_state for index, param_state in found.items() if param_state}
    indices = iter(range(len(weights)))
    groups = [{**group, "params": [next(indices) for _ in members]} for group, members in layout]
    groups[0][ENGINE_KEY] = _get_engine_state(engine)
    return {"state": state, "param_groups": groups}


def _get_parameter_state(engine: Engine, weight: Tensor, fragment: Fragment, gathers: bool) -> StateDict:
    values = dict(engine.basic_optimizer.state.get(fragment.master, {}))
    # Skip this before the first step, because optimizers take any entry to mean that their state is initialized.
    if weight.dtype is not fragment.master.dtype and (values or engine.global_steps > engine.skipped_steps):
        values[MASTER_KEY] = fragment.master
    result: StateDict = {}
    for key, value in values.items():
        if not _is_per_value(key, value, fragment.master.numel()):
            result[key] = copy.deepcopy(value)
        elif gathers:
            full = torch.zeros(get_full_shape(weight), dtype=value.dtype, device=engine.device)
            fragment.within(full).copy_(fragment.of(value))
            if engine.zero_optimization():
                dist.all_reduce(full)
            result[key] = full.cpu()
        else:
            is_replica = not engine.zero_optimization() and engine.global_rank > 0
            result[key] = fragment.to_shard(value, weight, is_replica=is_replica)
    return result


def locate_state(engine: Engine) -> dict[Tensor, Shard]:
    """Return this rank's part of each parameter's state. Without master weights, every rank has all of it."""
    fragments = {} if engine.optimizer is engine.basic_optimizer else locate_fragments(engine)
    return {weight: fragment.to_shard(fragment.master, weight) for weight, fragment in fragments.items()}


def _get_engine_state(engine: Engine) -> dict[str, object]:
    scaler, scheduler = _get_scaler(engine), engine.lr_scheduler
    return {
        "format": STATE_FORMAT,
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "scaler": {
            name: getattr(scaler, name) for name in _SCALER_FIELDS if engine.fp16_enabled() and hasattr(scaler, name)
        },
        "scheduler": None if scheduler is None else scheduler.state_dict(),
    }


def load_full_state(engine: Engine, layout: Layout, saved: StateDict) -> None:
    """Load this rank's shard of a full state. The ranks do not communicate."""
    groups = saved.get("param_groups", ())
    check_group_sizes(groups, [len(members) for _, members in layout])
    extra = groups[0].get(ENGINE_KEY)
    if extra is not None and extra["format"] > STATE_FORMAT:
        raise ValueError(f"This optimizer state is in format {extra['format']}. Upgrade fabric-compat to load it.")
    pairs = zip(
        (w for _, members in layout for w in members), (i for group in groups for i in group["params"]), strict=True
    )
    states = {weight: saved["state"][index] for weight, index in pairs if saved["state"].get(index)}
    _check_shapes(states)
    base = engine.basic_optimizer
    by_weight = (
        {weight: Fragment(weight, 0, 0, weight.numel()) for weight in states}
        if engine.optimizer is base
        else locate_fragments(engine)
    )
    # DeepSpeed keeps views of the present tensors, so new ones would take memory beside them.
    # Without master weights there are no views, and the present tensors may be the very ones that are being loaded.
    spare = {} if engine.optimizer is base else dict(base.state)
    base.state.clear()
    for weight, state in states.items():
        if weight in by_weight:
            fragment = by_weight[weight]
            _load_fragment(base.state[fragment.master], state, fragment, weight, spare.get(fragment.master, {}))
    for (group, _), loaded in zip(layout, groups, strict=True):
        group.update({key: copy.deepcopy(value) for key, value in loaded.items() if key != "params"})
        group.pop(ENGINE_KEY, None)
    for group, members in layout:
        masters = {by_weight[weight].master for weight in members if weight in by_weight}
        _move_step_counts(base, masters, is_on_device=bool(group.get("fused") or group.get("capturable")))
    if extra is not None:
        _load_engine_state(engine, extra)


def _move_step_counts(optimizer: Optimizer, masters: set[Tensor], *, is_on_device: bool) -> None:
    """Put the counts where torch's own loading does: beside the weights for a fused or capturable step."""
    for master in masters:
        if isinstance(step := optimizer.state.get(master, {}).get("step"), Tensor):
            optimizer.state[master]["step"] = step.to(master.device, torch.float32) if is_on_device else step.cpu()


def _check_shapes(states: Mapping[Tensor, Mapping[str, object]]) -> None:
    for weight, state in states.items():
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and value.dim() > 0
                and key != "step"
                and value.shape != get_full_shape(weight)
            ):
                raise ValueError(
                    f"The saved optimizer state has {key!r} of shape {tuple(value.shape)} for a parameter of shape "
                    f"{tuple(get_full_shape(weight))}. Load the checkpoint of this model."
                )


def _load_fragment(values: StateDict, state: StateDict, fragment: Fragment, weight: Tensor, spare: StateDict) -> None:
    for key, value in state.items():
        if key == MASTER_KEY:
            if fragment.master is not weight:
                _copy_fragment(value, fragment, fragment.master, weight)
        elif isinstance(value, UnreadTensor) or _is_per_value(key, value, get_full_shape(weight).numel()):
            if key not in values:
                values[key] = _make_zeros(fragment.master, spare.get(key))
            _copy_fragment(value, fragment, values[key], weight)
        else:
            values[key] = copy.deepcopy(value)


def _copy_fragment(value: Tensor | UnreadTensor, fragment: Fragment, flat: Tensor, weight: Tensor) -> None:
    if isinstance(value, UnreadTensor):
        value.read_into(fragment.to_shard(flat, weight))
    else:
        fragment.of(flat).copy_(fragment.within(value))


def _make_zeros(master: Tensor, spare: object) -> Tensor:
    if isinstance(spare, Tensor) and (spare.shape, spare.dtype) == (master.shape, master.dtype):
        return spare.zero_()
    return torch.zeros_like(master)


def _load_engine_state(engine: Engine, extra: StateDict) -> None:
    for name in _COUNTERS:
        setattr(engine, name, extra["counters"][name])
    for name, value in extra["scaler"].items() if engine.fp16_enabled() else ():
        setattr(_get_scaler(engine), name, value)
    if engine.lr_scheduler is not None and extra["scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(extra["scheduler"])
