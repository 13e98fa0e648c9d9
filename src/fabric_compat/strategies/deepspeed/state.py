"""A DeepSpeed optimizer's state in the layout of the plain optimizer, so that it loads at any stage and size.

What only DeepSpeed has goes where a plain optimizer carries it along: half-precision training's fp32 weights into
each parameter's state, and the counters and the loss scale into the first group.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.strategies.deepspeed.masters import Fragment, fragments, whole_shape

STATE_FORMAT = 1
MASTER_KEY = "fp32_weight"
ENGINE_KEY = "deepspeed"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# The optimizer's groups, each with the parameters that it had before DeepSpeed replaced them by masters.
Layout = Sequence[tuple[dict[str, Any], Sequence[Tensor]]]


def _scaler(engine: Any) -> Any:
    zero = engine.optimizer
    return getattr(zero, "loss_scale_config", None) or getattr(zero, "loss_scaler", None)


def loss_scale(engine: Any) -> float:
    return float(getattr(_scaler(engine), "cur_scale", 1.0))


def _is_per_value(key: str, value: object, size: int) -> bool:
    if not isinstance(value, Tensor) or key == "step" or value.numel() == 1 != size:
        return False
    if value.numel() != size:
        raise NotImplementedError(f"The optimizer's {key!r} has no value for each weight, so ZeRO cannot shard it.")
    return True


def whole_state(engine: Any, layout: Layout) -> dict[str, Any]:
    """Every rank must call this, unless the engine is at stage 0."""
    base = engine.basic_optimizer
    weights = [weight for _, members in layout for weight in members]
    if engine.optimizer is base:
        state = {index: base.state[weight] for index, weight in enumerate(weights) if weight in base.state}
    else:
        parts = fragments(engine)
        found = {
            index: _whole(engine, weight, parts[weight]) for index, weight in enumerate(weights) if weight in parts
        }
        state = {index: param_state for index, param_state in found.items() if param_state}
    indices = iter(range(len(weights)))
    groups = [{**group, "params": [next(indices) for _ in members]} for group, members in layout]
    groups[0][ENGINE_KEY] = _engine_state(engine)
    return {"state": state, "param_groups": groups}


def _whole(engine: Any, weight: Tensor, part: Fragment) -> dict[str, Any]:
    held = dict(engine.basic_optimizer.state.get(part.master, {}))
    # Not before the first step: an optimizer takes any entry as a sign that it has made its own.
    if weight.dtype is not part.master.dtype and (held or engine.global_steps > engine.skipped_steps):
        held[MASTER_KEY] = part.master
    result = {}
    for key, value in held.items():
        if _is_per_value(key, value, part.master.numel()):
            whole = torch.zeros(whole_shape(weight), dtype=value.dtype, device=engine.device)
            part.within(whole).copy_(part.of(value))
            if engine.zero_optimization():
                dist.all_reduce(whole)
            result[key] = whole.cpu()
        else:
            result[key] = copy.deepcopy(value)
    return result


def _engine_state(engine: Any) -> dict[str, Any]:
    scaler, scheduler = _scaler(engine), engine.lr_scheduler
    return {
        "format": STATE_FORMAT,
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "scaler": {
            name: getattr(scaler, name) for name in _SCALER_FIELDS if engine.fp16_enabled() and hasattr(scaler, name)
        },
        "scheduler": None if scheduler is None else scheduler.state_dict(),
    }


def load_whole_state(engine: Any, layout: Layout, saved: Mapping[str, Any]) -> None:
    """Each rank takes its own part, and needs no other rank for that."""
    groups = saved.get("param_groups", ())
    if [len(group["params"]) for group in groups] != [len(members) for _, members in layout]:
        raise ValueError("The saved optimizer state has other parameter groups than this optimizer.")
    extra = groups[0].get(ENGINE_KEY)
    if extra is not None and extra["format"] > STATE_FORMAT:
        raise ValueError(f"This optimizer state is in format {extra['format']}. Upgrade fabric-compat to load it.")
    pairs = zip(
        (w for _, members in layout for w in members), (i for group in groups for i in group["params"]), strict=True
    )
    states = {weight: saved["state"][index] for weight, index in pairs if saved["state"].get(index)}
    _check_shapes(states)
    base = engine.basic_optimizer
    parts = (
        {state: Fragment(state, 0, 0, state.numel()) for state in states} if engine.optimizer is base else fragments(engine)
    )
    base.state.clear()
    for weight, state in states.items():
        if weight in parts:
            _load_part(base.state[parts[weight].master], state, parts[weight], weight)
    for (group, _), loaded in zip(layout, groups, strict=True):
        group.update({key: copy.deepcopy(value) for key, value in loaded.items() if key != "params"})
        group.pop(ENGINE_KEY, None)
    if extra is not None:
        _load_engine_state(engine, extra)


def _check_shapes(states: Mapping[Tensor, Mapping[str, Any]]) -> None:
    for weight, state in states.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 0 and key != "step" and value.shape != whole_shape(weight):
                raise ValueError(
                    f"The saved optimizer state has {key!r} of shape {tuple(value.shape)} for a parameter of shape "
                    f"{tuple(whole_shape(weight))}. Load the checkpoint of this model."
                )


def _load_part(held: dict[str, Any], state: Mapping[str, Any], part: Fragment, weight: Tensor) -> None:
    for key, value in state.items():
        if key == MASTER_KEY:
            if part.master is not weight:
                part.of(part.master).copy_(part.within(value))
        elif _is_per_value(key, value, whole_shape(weight).numel()):
            if key not in held:
                held[key] = torch.zeros_like(part.master)
            part.of(held[key]).copy_(part.within(value))
        else:
            held[key] = copy.deepcopy(value)


def _load_engine_state(engine: Any, extra: Mapping[str, Any]) -> None:
    for name in _COUNTERS:
        setattr(engine, name, extra["counters"][name])
    for name, value in extra["scaler"].items() if engine.fp16_enabled() else ():
        setattr(_scaler(engine), name, value)
    if engine.lr_scheduler is not None and extra["scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(extra["scheduler"])
