"""The DeepSpeed configuration: reading it, and the defaults that must not be left to the library."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 2**20
_TRAINING_KEYS = ("optimizer", "scheduler")


def read_config(source: Any) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return {key: read_config(value) if isinstance(value, Mapping) else value for key, value in source.items()}
    path = Path(os.fspath(source)).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no DeepSpeed configuration at {path}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB, so it is no DeepSpeed configuration.")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The DeepSpeed configuration {path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"The DeepSpeed configuration {path} must be a JSON object, not a {type(config).__name__}.")
    return config


def fill_defaults(config: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    """Fill in what the user left out so that nothing happens that they did not ask for."""
    result = copy.deepcopy(dict(config))
    result.setdefault("gradient_clipping", 0.0)  # Recent releases clip at 1.0.
    result.setdefault("zero_force_ds_cpu_optimizer", False)  # They also refuse to offload a torch optimizer.
    result.setdefault("zero_allow_untested_optimizer", True)
    if "train_batch_size" in result:
        # Fabric would write 1, and DeepSpeed would then accumulate until it has seen a whole batch.
        per_step = world_size * result.get("gradient_accumulation_steps", 1)
        result.setdefault("train_micro_batch_size_per_gpu", result["train_batch_size"] // per_step)
    return result


def with_cast_buffers(config: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed used to cast the whole model. With fp32 buffers beside half-precision weights, batch norm fails."""
    enabled = [name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True]
    if not enabled:
        return dict(config)
    return {**config, "data_types": {"buffer_dtype": enabled[0], **config.get("data_types", {})}}


def for_frozen_model(config: Mapping[str, Any], *, is_stage_3: bool) -> dict[str, Any]:
    """Stages 1 and 2 shard what a frozen model does not have, and refuse it."""
    dropped = _TRAINING_KEYS if is_stage_3 else (*_TRAINING_KEYS, "zero_optimization")
    return {key: value for key, value in config.items() if key not in dropped}
