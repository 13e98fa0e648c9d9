"""Let the options of `run`, such as `--accelerator cpu`, replace what the program hard-codes."""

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
from fabric_compat.translate.result import LegacyArguments
from fabric_compat.translate.spec import Devices, ObjectSpec, format_keywords

_TPU_NAMES = ("tpu_spawn", "single_tpu", "xla", "single_xla")


def parse_overrides(overrides: Overrides) -> Overrides:
    """Validate the options now, rather than when the program reaches its constructor."""
    readers: dict[str, Callable[[Any], Any]] = {
        "accelerator": parse_accelerator,
        "strategy": lambda value: parse_strategy(str(value)),
        "devices": _parse_nonempty_devices,
        "num_nodes": parse_num_nodes,
        # "16" stays as it is, because what it means depends on the hardware.
        "precision": lambda value: parse_precision(value) and str(value),
    }
    return Overrides(**{name: readers[name](value) for name, value in overrides.given().items()})


def _parse_nonempty_devices(value: object) -> Devices:
    devices = parse_devices("devices", value)
    if not devices:
        raise ValueError(f"{format_keywords(devices=value)} leaves nothing to run on. Pass 1 or more, or leave it out.")
    return devices


def apply_overrides(arguments: LegacyArguments, overrides: Overrides) -> LegacyArguments:
    if overrides.strategy is not None:
        arguments = _drop_strategy(arguments).change(strategy=overrides.strategy)
    if overrides.accelerator is not None:
        accelerator = parse_accelerator(overrides.accelerator)
        leaves_gpu = accelerator == "cpu" and _may_use_gpu(arguments)
        arguments = _change_accelerator(arguments, accelerator)
        if leaves_gpu and overrides.precision is None and str(arguments.precision).strip() in ("16", "16-mixed"):
            # The CPU's autocast covers other operations than CUDA's, so code that relies on the latter can fail.
            note = Note(
                "FC320",
                format_keywords(precision=arguments.precision),
                "`--precision bf16` to rehearse mixed precision",
            )
            arguments = arguments.change(note, precision=32)
    if overrides.devices is not None:
        arguments = _drop_fixed_devices(arguments).change(devices=parse_devices("devices", overrides.devices))
    if overrides.accelerator is not None and arguments.accelerator == "cpu" and arguments.devices is not None:
        arguments = arguments.change(devices=as_process_count(arguments.devices))
    if overrides.precision is not None:
        arguments = _drop_precision_plugin(arguments).change(precision=overrides.precision)
    return arguments if overrides.num_nodes is None else arguments.change(num_nodes=overrides.num_nodes)


def _may_use_gpu(arguments: LegacyArguments) -> bool:
    hardware = get_strategy_hardware(arguments) or get_hardware(arguments.accelerator)
    return hardware not in ("cpu", "tpu") and (hardware or arguments.accelerator) is not None


def _drop_strategy(arguments: LegacyArguments) -> LegacyArguments:
    """Drop the strategy object and keep what it carried."""
    parts = [arguments.get_strategy_argument(name) for name in ("precision", "checkpoint_io", "cluster_environment")]
    plugins = (*arguments.plugins, *(part for part in parts if part is not None))
    return _move_devices_into_flags(arguments).change(strategy=None, plugins=plugins)


def _move_devices_into_flags(arguments: LegacyArguments) -> LegacyArguments:
    hardware = get_strategy_hardware(arguments)
    if hardware is None:
        return arguments
    devices = arguments.get_strategy_argument("parallel_devices") or [
        device for device in [arguments.get_strategy_argument("device")] if device is not None
    ]
    indices = [int(str(device).rpartition(":")[2]) for device in devices if str(device)[-1].isdigit()]
    chosen = indices if indices and hardware != "cpu" else len(devices) or arguments.devices
    return arguments.change(accelerator=hardware, devices=chosen)


def _drop_fixed_devices(arguments: LegacyArguments) -> LegacyArguments:
    if arguments.get_strategy_argument("device") is not None:
        return _drop_strategy(arguments)
    if arguments.get_strategy_argument("parallel_devices"):
        return _move_devices_into_flags(arguments).change(
            strategy=arguments.strategy.with_arguments(parallel_devices=None)
        )
    return arguments


def _drop_precision_plugin(arguments: LegacyArguments) -> LegacyArguments:
    plugins = tuple(plugin for plugin in arguments.plugins if not isinstance(plugin, ObjectSpec))
    if arguments.get_strategy_argument("precision") is not None:
        arguments = arguments.change(strategy=arguments.strategy.with_arguments(precision=None))
    return arguments.change(plugins=plugins)


def _change_accelerator(arguments: LegacyArguments, accelerator: str) -> LegacyArguments:
    """Set the accelerator, and drop every argument that is tied to other hardware."""
    target = "cuda" if accelerator == "gpu" else accelerator
    tied = get_strategy_hardware(arguments)
    if target != "tpu" and (tied == "tpu" or arguments.strategy in _TPU_NAMES):
        arguments = _drop_strategy(arguments)
    elif tied not in (None, target):
        arguments = _drop_fixed_devices(arguments)
    if arguments.get_strategy_argument("process_group_backend") == "nccl" and target == "cpu":
        arguments = arguments.change(strategy=arguments.strategy.with_arguments(process_group_backend=None))
    plugin = arguments.precision_plugin
    if plugin is not None and _plugin_hardware(plugin) not in (None, target):
        precision = plugin.arguments.get("precision") or getattr(plugin.source, "precision", None)
        arguments = _drop_precision_plugin(arguments).change(precision=str(precision).partition("-")[0])
    # An accelerator object for the same hardware may hold the user's own behaviour.
    return arguments if get_hardware(arguments.accelerator) == target else arguments.change(accelerator=accelerator)


def _plugin_hardware(plugin: ObjectSpec) -> str | None:
    if plugin.is_a("XLAPrecision"):
        return "tpu"
    device = plugin.arguments.get("device") or getattr(plugin.source, "device", None)
    return str(device) if plugin.is_a("MixedPrecision") else None
