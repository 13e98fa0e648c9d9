"""Parse the values of the old flags, and list their replacements."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

from fabric_compat.diagnostics.old_error_types import mark_old_type
from fabric_compat.translate.spec import Devices, format_keywords
from fabric_compat.utils.suggest import suggest_choice

ACCELERATORS = ("cpu", "gpu", "cuda", "mps", "tpu", "auto")

OLD_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
PRECISIONS = (*OLD_PRECISIONS.values(), "16-true", "bf16-true", "transformer-engine", "transformer-engine-float16")

DDP_NAMES = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
STRATEGIES = (
    *("auto", *DDP_NAMES, "ddp_find_unused_parameters_true", "dp"),
    *("deepspeed", "deepspeed_stage_1", "deepspeed_stage_1_offload", "deepspeed_stage_2", "deepspeed_stage_2_offload"),
    *("deepspeed_stage_3", "deepspeed_stage_3_offload", "deepspeed_stage_3_offload_nvme"),
    *("fsdp", "fsdp_cpu_offload", "xla", "xla_fsdp", "single_xla"),
)
SHARDED_STRATEGIES = {"ddp_sharded": "ddp", "ddp_sharded_spawn": "ddp_spawn"}
OLD_STRATEGIES = {
    **{f"{name}_find_unused_parameters_false": name for name in (*DDP_NAMES, *SHARDED_STRATEGIES)},
    "tpu_spawn": "xla",
    "single_tpu": "single_xla",
    "fsdp_full_shard_offload": "fsdp_cpu_offload",
}
# Trainer features that no Lite release accepted, and the nearest thing that Lite does.
REFUSED_STRATEGIES = {"ddp2": "ddp", "ddp_cpu": "ddp_spawn", "horovod": "ddp", "bagua": "ddp", "fsdp_native": "fsdp"}

MAX_TPU_CORES = 8


def parse_accelerator(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(
            f"{format_keywords(accelerator=value)} is neither an accelerator's name nor an accelerator object."
        )
    name = value.strip().lower()
    if name in STRATEGIES and name not in ACCELERATORS:
        raise ValueError(
            f"{format_keywords(accelerator=value)} names a strategy. Pass {format_keywords(strategy=name)}."
        )
    if name not in ACCELERATORS:
        raise ValueError(
            f"{format_keywords(accelerator=value)} is not an accelerator. {suggest_choice(value, ACCELERATORS)}"
        )
    return name


def parse_strategy(value: str, registered: Sequence[str] = ()) -> str:
    """Return the current name. The two sharded names stay as they are, because their fate depends on the release."""
    name = value.strip().lower()
    if name in REFUSED_STRATEGIES:
        raise ValueError(
            f"{format_keywords(strategy=value)} was a Trainer feature that Lite never had. "
            f"The nearest is {format_keywords(strategy=REFUSED_STRATEGIES[name])}."
        )
    name = OLD_STRATEGIES.get(name, name)
    known = (*STRATEGIES, *SHARDED_STRATEGIES)
    if name not in known and name not in registered:
        raise ValueError(f"{format_keywords(strategy=value)} is not a strategy. {suggest_choice(value, known)}")
    return name


def parse_precision(value: object) -> str:
    text = str(value).strip().lower()
    name = OLD_PRECISIONS.get(text, text)
    if name not in PRECISIONS:
        advice = suggest_choice(value, (*OLD_PRECISIONS, *PRECISIONS))
        raise ValueError(f"{format_keywords(precision=value)} is not a precision. {advice}")
    return name


def parse_num_nodes(value: object) -> int:
    if value is None:
        return 1
    if not re.fullmatch(r"0*[1-9]\d{0,8}", str(value)):
        raise ValueError(f"{format_keywords(num_nodes=value)} must be a whole number of machines, 1 or more.")
    return int(str(value))


def parse_devices(flag: str, value: object) -> Devices:
    """Read a count (-1 for all), a list of indices or "auto". `"3"` is a count and `"3,"` an index."""
    try:
        parsed = _parse_device_text(value) if isinstance(value, str) else _parse_device_numbers(value)
    except (TypeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        message = (
            f'{format_keywords(**{flag: value})} is not a count (2), a list of indices ([0, 1] or "0,1") or "auto".'
        )
        raise mark_old_type(kind(message), "MisconfigurationException") from None
    if isinstance(parsed, int) and parsed < -1:
        raise ValueError(f"{format_keywords(**{flag: value})} is negative. Pass a count, or -1 for all devices.")
    if isinstance(parsed, list) and (len(set(parsed)) < len(parsed) or min(parsed, default=0) < 0):
        message = f"{format_keywords(**{flag: value})} must list each index once, and none below 0."
        raise mark_old_type(ValueError(message), "MisconfigurationException")
    return parsed


def _parse_device_text(value: str) -> Devices:
    text = value.strip().lower()
    if text == "auto":
        return text
    if "," in text or text.startswith("[") or not text:
        return [int(item) for item in text.strip("[]").split(",") if item.strip()]
    return int(text)


def _parse_device_numbers(value: Any) -> Devices:
    if isinstance(value, Sequence):
        return [operator.index(item) for item in value]
    return operator.index(value)


def parse_tpu_cores(flag: str, value: object) -> Devices:
    """Read an old choice of TPU cores, whose indices ran from 1, as Fabric's `devices`."""
    cores = parse_devices(flag, value)
    if not isinstance(cores, list):
        return "auto" if cores == -1 else cores
    return [to_tpu_index(flag, cores)]


def to_tpu_index(flag: str, cores: list[int]) -> int:
    if len(cores) != 1 or not 1 <= cores[0] <= MAX_TPU_CORES:
        raise ValueError(
            f"{format_keywords(**{flag: cores})} must be a count, or one core from [1] to [{MAX_TPU_CORES}]."
        )
    return cores[0] - 1


def name_with_search(name: str, searches: bool) -> str:
    """Return the Trainer's name for a strategy that does or does not search for unused parameters."""
    return f"{name}_find_unused_parameters_{str(searches).lower()}" if name in DDP_NAMES else name
