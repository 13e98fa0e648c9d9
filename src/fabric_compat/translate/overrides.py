"""The step that lets the options of `run` replace what the program hard-codes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabric_compat.config.settings import Overrides
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import (
    parse_accelerator,
    parse_devices,
    parse_num_nodes,
    parse_precision,
    parse_strategy,
)
from fabric_compat.translate.hardware import as_process_count, get_strategy_hardware
from fabric_compat.translate.result import Devices, LegacyArguments
from fabric_compat.translate.spec import ObjectSpec, format_keywords

_TPU_NAMES = ("tpu_spawn", "single_tpu", "xla", "single_xla")


def parse_overrides(overrides: Overrides) -> Overrides:
    """Refuse a bad value now, rather than when the program gets to its constructor."""
    readers: dict[str, Callable[[Any], Any]] = {
        "accelerator": parse_accelerator,
        "strategy": lambda value: parse_strategy(str(value)),
        "devices": _some_devices,
        "num_nodes": parse_num_nodes,
        # "16" stays as it is, because what it means depends on the hardware.
        "precision": lambda value: parse_precision(value) and str(value),
    }
    return Overrides(**{name: readers[name](value) for name, value in overrides.given().items()})


def _some_devices(value: object) -> Devices:
    devices = parse_devices("devices", value)
    if not devices:
        raise ValueError(f"{format_keywords(devices=value)} leaves nothing to run on. Pass 1 or more, or leave it out.")
    return devices


def apply_overrides(draft: LegacyArguments, overrides: Overrides) -> LegacyArguments:
    if overrides.strategy is not None:
        draft = _without_strategy(draft).change(strategy=overrides.strategy)
    if overrides.accelerator is not None:
        accelerator = parse_accelerator(overrides.accelerator)
        leaves_gpu = accelerator == "cpu" and _may_use_gpu(draft)
        draft = _moved(draft, accelerator)
        if leaves_gpu and overrides.precision is None and str(draft.precision).strip() in ("16", "16-mixed"):
            # The CPU's autocast covers other operations than CUDA's, so code that relies on the latter can fail.
            note = Note(
                "FC320", format_keywords(precision=draft.precision), "`--precision bf16` to rehearse mixed precision"
            )
            draft = draft.change(note, precision=32)
    if overrides.devices is not None:
        draft = _without_fixed_devices(draft).change(devices=parse_devices("devices", overrides.devices))
    if overrides.accelerator is not None and draft.accelerator == "cpu" and draft.devices is not None:
        draft = draft.change(devices=as_process_count(draft.devices))
    if overrides.precision is not None:
        draft = _without_precision_plugin(draft).change(precision=overrides.precision)
    return draft if overrides.num_nodes is None else draft.change(num_nodes=overrides.num_nodes)


def _may_use_gpu(draft: LegacyArguments) -> bool:
    hardware = get_strategy_hardware(draft) or get_hardware(draft.accelerator)
    return hardware not in ("cpu", "tpu") and (hardware or draft.accelerator) is not None


def _without_strategy(draft: LegacyArguments) -> LegacyArguments:
    """Drop the strategy object and keep what it carried."""
    parts = [draft.part(name) for name in ("precision", "checkpoint_io", "cluster_environment")]
    plugins = (*draft.plugins, *(part for part in parts if part is not None))
    return _devices_into_flags(draft).change(strategy=None, plugins=plugins)


def _devices_into_flags(draft: LegacyArguments) -> LegacyArguments:
    hardware = get_strategy_hardware(draft)
    if hardware is None:
        return draft
    devices = draft.part("parallel_devices") or [device for device in [draft.part("device")] if device is not None]
    indices = [int(str(device).rpartition(":")[2]) for device in devices if str(device)[-1].isdigit()]
    chosen = indices if indices and hardware != "cpu" else len(devices) or draft.devices
    return draft.change(accelerator=hardware, devices=chosen)


def _without_fixed_devices(draft: LegacyArguments) -> LegacyArguments:
    if draft.part("device") is not None:
        return _without_strategy(draft)
    if draft.part("parallel_devices"):
        return _devices_into_flags(draft).change(strategy=draft.strategy.with_arguments(parallel_devices=None))
    return draft


def _without_precision_plugin(draft: LegacyArguments) -> LegacyArguments:
    plugins = tuple(plugin for plugin in draft.plugins if not isinstance(plugin, ObjectSpec))
    if draft.part("precision") is not None:
        draft = draft.change(strategy=draft.strategy.with_arguments(precision=None))
    return draft.change(plugins=plugins)


def _moved(draft: LegacyArguments, accelerator: str) -> LegacyArguments:
    """Let go of everything that is tied to other hardware."""
    target = "cuda" if accelerator == "gpu" else accelerator
    tied = get_strategy_hardware(draft)
    if target != "tpu" and (tied == "tpu" or draft.strategy in _TPU_NAMES):
        draft = _without_strategy(draft)
    elif tied not in (None, target):
        draft = _without_fixed_devices(draft)
    if draft.part("process_group_backend") == "nccl" and target == "cpu":
        draft = draft.change(strategy=draft.strategy.with_arguments(process_group_backend=None))
    plugin = draft.precision_plugin
    if plugin is not None and _plugin_hardware(plugin) not in (None, target):
        precision = plugin.arguments.get("precision") or getattr(plugin.source, "precision", None)
        draft = _without_precision_plugin(draft).change(precision=str(precision).partition("-")[0])
    # An accelerator object for the same hardware may hold the user's own behaviour.
    return draft if get_hardware(draft.accelerator) == target else draft.change(accelerator=accelerator)


def _plugin_hardware(plugin: ObjectSpec) -> str | None:
    if plugin.is_a("XLAPrecision"):
        return "tpu"
    device = plugin.arguments.get("device") or getattr(plugin.source, "device", None)
    return str(device) if plugin.is_a("MixedPrecision") else None
