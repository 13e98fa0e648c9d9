"""Read a DeepSpeed configuration, and fill in the defaults that would otherwise change a program's results."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path

from fabric_compat.utils.files import FileTooLargeError, read_limited
from fabric_compat.utils.types import Json

MAX_CONFIG_BYTES = 2**20
_TRAINING_KEYS = ("optimizer", "scheduler")


def read_config(source: Mapping[str, object] | str | os.PathLike[str]) -> dict[str, object]:
    if isinstance(source, Mapping):
        return {key: read_config(value) if isinstance(value, Mapping) else value for key, value in source.items()}
    path = Path(os.fspath(source)).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no DeepSpeed configuration at {path}.")
    try:
        config = json.loads(read_limited(path, MAX_CONFIG_BYTES))
    except FileTooLargeError as error:
        raise ValueError(f"{path} is {error}, so it cannot be a DeepSpeed configuration.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The DeepSpeed configuration {path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"The DeepSpeed configuration {path} must be a JSON object, not a {type(config).__name__}.")
    return config


def fill_defaults(config: Json, world_size: int) -> dict[str, object]:
    """Add settings that keep DeepSpeed from clipping, accumulating or waiting when the user did not ask for it."""
    result = copy.deepcopy(dict(config))
    result.setdefault("gradient_clipping", 0.0)  # Recent releases clip at 1.0.
    result.setdefault("zero_force_ds_cpu_optimizer", False)  # They also refuse to offload a torch optimizer.
    result.setdefault("zero_allow_untested_optimizer", True)
    # DeepSpeed's timer would make the host wait for the GPU twice in each step.
    result.setdefault("timers", {"throughput": {"synchronized": False}})
    if "train_batch_size" in result:
        # Fabric would write 1, and DeepSpeed would then accumulate until it has seen a whole batch.
        per_step = world_size * result.get("gradient_accumulation_steps", 1)
        result.setdefault("train_micro_batch_size_per_gpu", result["train_batch_size"] // per_step)
    return result


def with_cast_buffers(config: Json) -> dict[str, object]:
    """Make DeepSpeed cast buffers too, as its old releases did.

    Batch norm fails with fp32 buffers and 16-bit weights.
    """
    enabled = [name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True]
    if not enabled:
        return dict(config)
    return {**config, "data_types": {"buffer_dtype": enabled[0], **config.get("data_types", {})}}


def for_frozen_model(config: Mapping[str, object], *, is_stage_3: bool) -> dict[str, object]:
    """Remove the training settings. ZeRO stages 1 and 2 reject a model without trainable parameters."""
    dropped = _TRAINING_KEYS if is_stage_3 else (*_TRAINING_KEYS, "zero_optimization")
    return {key: value for key, value in config.items() if key not in dropped}
