"""Build Fabric objects from their specs. This is the only part of the translation that imports torch."""

from __future__ import annotations

from typing import Any

from lightning.fabric.strategies import STRATEGY_REGISTRY

from fabric_compat.strategies.deepspeed.hardware import keep_deepspeed_on_cpu
from fabric_compat.strategies.registry import find_class_to_build, upgrade_instance
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.spec import STRATEGY_ATTRIBUTES, ObjectSpec
from fabric_compat.translate.strategies import ShardedSpec
from fabric_compat.utils.extras import check_engine_installed
from fabric_compat.utils.lightning_copies import convert_standalone
from fabric_compat.utils.types import Kwargs

_PARTS = ("accelerator", "precision", "cluster_environment", "checkpoint_io")


def build_keywords(given: Kwargs) -> dict[str, object]:
    """Return the keywords of `Fabric`. A name whose Fabric class has a known fault is replaced by our subclass."""
    hardware, strategy = get_hardware(given.get("accelerator")), given.get("strategy")
    if hardware == "tpu":
        given = _adapt_to_xla(given)
    elif isinstance(strategy, str) and strategy.startswith(("deepspeed", "fsdp")):
        check_engine_installed(strategy)
        entry = STRATEGY_REGISTRY[strategy]
        if entry["strategy"].__module__.startswith("lightning."):
            given = {**given, "strategy": ObjectSpec("strategies", entry["strategy"].__name__, entry["init_params"])}
    if (
        hardware == "cpu"
        and isinstance(given.get("strategy"), ObjectSpec)
        and given["strategy"].is_a("DeepSpeedStrategy")
    ):
        keep_deepspeed_on_cpu()
    return {name: build(value) for name, value in given.items()}


def _adapt_to_xla(given: Kwargs) -> Kwargs:
    keywords = dict(given)
    if isinstance(keywords["accelerator"], str):
        keywords["accelerator"] = ObjectSpec("accelerators", "XLAAccelerator")
    accelerator = keywords["accelerator"] = build(keywords["accelerator"])
    strategy, plugins = keywords.get("strategy", "xla"), keywords.get("plugins", ())
    strategy = ObjectSpec("strategies", "XLAStrategy") if strategy == "xla" else strategy
    strategy_arguments = strategy.arguments if isinstance(strategy, ObjectSpec) else {}
    if keywords.get("devices", "auto") in ("auto", -1):
        keywords["devices"] = 1 if "device" in strategy_arguments else accelerator.auto_device_count()
    devices = strategy_arguments.get("parallel_devices") or accelerator.get_parallel_devices(
        accelerator.parse_devices(keywords["devices"])
    )
    if isinstance(strategy, ObjectSpec) and strategy.name == "XLAStrategy" and len(devices) == 1:
        # torch-xla can no longer spawn for one core.
        parts = {name: strategy_arguments.get(name) for name in ("precision", "checkpoint_io")}
        strategy = ObjectSpec("strategies", "SingleDeviceXLAStrategy", {"device": devices[0], **parts})
    if strategy_arguments.get("precision") is None and not any(isinstance(plugin, ObjectSpec) for plugin in plugins):
        plugins = (*plugins, ObjectSpec("plugins", "XLAPrecision", {"precision": keywords.pop("precision", "32-true")}))
    return keywords | {"strategy": strategy, "plugins": plugins}


def build(value: object) -> Any:
    if isinstance(value, tuple):
        return [build(item) for item in value]
    if not isinstance(value, ObjectSpec):
        return convert_standalone(value)
    arguments = {name: build(item) if name in _PARTS else item for name, item in value.arguments.items()}
    if value.source is None:
        check_engine_installed(value.name)
        cls = find_class_to_build(value.package, "DDPShardedStrategy" if isinstance(value, ShardedSpec) else value.name)
        return cls(**{name: item for name, item in arguments.items() if item is not None})
    own = upgrade_instance(value.source)
    vars(own).update({STRATEGY_ATTRIBUTES[name]: item for name, item in arguments.items()})
    return own
