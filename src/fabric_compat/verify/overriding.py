"""Apply the options of `run`, such as `--accelerator cpu`, to a program that runs on plain Lightning 2."""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import Any

from fabric_compat.config.releases import Release
from fabric_compat.config.settings import Overrides
from fabric_compat.translate.flags import name_with_search, parse_devices, parse_precision
from fabric_compat.translate.hardware import as_process_count
from fabric_compat.utils import patches
from fabric_compat.utils.types import Kwargs

# The modules that define a class which takes the hardware's flags, with the name of that class.
CLASSES = {
    **dict.fromkeys(("lightning.fabric.fabric", "lightning_fabric.fabric"), "Fabric"),
    **dict.fromkeys(("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"), "Trainer"),
}


def override_flags(flags: Kwargs, overrides: Overrides, release: Release, *, is_trainer: bool) -> Kwargs:
    """Return today's flags as the overrides change them, in the way that `run` changes the old ones."""
    result = flags | overrides.given()
    if overrides.devices is not None:
        result["devices"] = parse_devices("devices", overrides.devices)
    if overrides.precision is not None:
        result["precision"] = parse_precision(overrides.precision)
    if overrides.accelerator == "cpu":
        result["devices"] = as_process_count(parse_devices("devices", result.get("devices", "auto")))
        leaves_gpu = flags.get("accelerator", "auto") not in ("cpu", "tpu")
        if leaves_gpu and overrides.precision is None and str(flags.get("precision")) in ("16", "16-mixed"):
            result["precision"] = "32-true"
    devices = result.get("devices")
    count = len(devices) if isinstance(devices, list) else devices
    if result.get("strategy", "auto") == "auto" and overrides.devices and isinstance(count, int) and count > 1:
        result["strategy"] = "ddp_spawn" if is_trainer else release.default_parallel_strategy
    if is_trainer and result.get("strategy") != flags.get("strategy"):
        result["strategy"] = name_with_search(result["strategy"], True)
    return result


def override_constructor(module: ModuleType, overrides: Overrides, release: Release) -> None:
    """Make the Fabric or the Trainer of this module follow the overrides."""
    cls = getattr(module, CLASSES[module.__name__])
    today, is_trainer = cls.__init__, cls.__name__ == "Trainer"

    @wraps(today)
    def initialise(self: Any, **flags: Any) -> None:
        changed = override_flags(flags, overrides, release, is_trainer=is_trainer)
        if overrides.accelerator == "cpu" and getattr(flags.get("strategy"), "process_group_backend", None) == "nccl":
            flags["strategy"]._process_group_backend = None
        today(self, **changed)
        is_widened = changed.get("precision") == "32-true" and flags.get("precision") not in (None, 32, "32-true")
        if is_widened and not is_trainer and release.casts_at_full_precision:
            # The old program now has Lite's casts, which the migration had no reason to keep.
            self.strategy.precision.convert_input = self.strategy.precision.convert_output = _cast_to_float32

    patches.VERIFY_PROBE.set_attribute(cls, "__init__", initialise)


def _cast_to_float32(data: object) -> object:
    from fabric_compat.utils.tree import map_tensors  # The probe has to be in place before torch is imported.

    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, data)
