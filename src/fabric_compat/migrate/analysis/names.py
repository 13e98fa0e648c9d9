"""Classify the dotted names of old programs, and find where they are now, by the run-time tables."""

from __future__ import annotations

import os
import re
from functools import cache
from importlib.util import find_spec

from fabric_compat import legacy
from fabric_compat.config.releases import Release
from fabric_compat.legacy.paths import (
    LITE_CLASS_TARGETS,
    LITE_TO_FABRIC,
    TRAINER_TO_FABRIC,
    find_successor,
    locate,
    old_modules,
)
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.translate.accelerators import accelerator_to_spec
from fabric_compat.translate.registry import PRECISION_REGISTRY, STRATEGY_REGISTRY
from fabric_compat.translate.spec import Package
from fabric_compat.utils.package_names import FABRIC_CLASS

FABRIC = "lightning.fabric"
_TRAINERS, _FABRICS = tuple(TRAINER_TO_FABRIC), (*TRAINER_TO_FABRIC.values(), *LITE_TO_FABRIC)
_OUR_LITE = ("fabric_compat.Lite", "fabric_compat.LightningLite")
_PARTS = ("strategies", "plugins", "accelerators")
# Fabric 1.9's spellings of classes whose arguments have changed since.
SAME_AS = {
    "MixedPrecision": "MixedPrecisionPlugin",
    "FSDPPrecision": "FullyShardedNativeMixedPrecisionPlugin",
    "Precision": "PrecisionPlugin",
    "DoublePrecision": "DoublePrecisionPlugin",
    "XLAStrategy": "TPUSpawnStrategy",
}
# What stands in Fabric for the things that `run` provides from our own package.
_OURS_IN_FABRIC = {
    **dict.fromkeys(("LightningLite", "StandaloneLite"), f"{FABRIC}:Fabric"),
    **{f"_Lite{kind}": f"{FABRIC}.wrappers:_Fabric{kind}" for kind in ("Module", "Optimizer", "DataLoader")},
    "seed_everything": f"{FABRIC}:seed_everything",
    "seed_worker": f"{FABRIC}.utilities.seed:pl_worker_init_function",
    "OldSamplerWrapper": f"{FABRIC}.utilities.distributed:DistributedSamplerWrapper",
}
# Plugins that work as they are, but only from the copy of Fabric that they are given to.
_FABRICS_OWN = {
    r"(Torch|XLA)?CheckpointIO": f"{FABRIC}.plugins",
    r"\w+Environment": f"{FABRIC}.plugins.environments",
    r"(CUDA|MPS)Accelerator": f"{FABRIC}.accelerators",
}


def _below(path: str, roots: tuple[str, ...]) -> str | None:
    return next((path[len(root) + 1 :] for root in roots if path.startswith(f"{root}.")), None)


def find_trainer_package(path: str) -> str | None:
    return next((root for root in _TRAINERS if path.startswith(f"{root}.")), None)


def is_trainer(path: str) -> bool:
    return path == "lightning.Trainer" or (find_trainer_package(path) is not None and path.endswith(".Trainer"))


def is_in_fabric(path: str) -> bool:
    return _below(path, _FABRICS) is not None or path == "lightning.Fabric"


@cache
def find_provided_target(path: str) -> str | None:
    """Return the target that `run` provides for a name that Lightning no longer has."""
    module, _, name = path.rpartition(".")
    return locate(module, name)


@cache
def is_named_fabric(path: str) -> bool:
    return FABRIC_CLASS.fullmatch(path) is not None


def is_our_lite(path: str) -> bool:
    return path in _OUR_LITE


def is_lite_class(path: str, release: Release) -> bool:
    if is_named_fabric(path):
        return release.has_old_fabric
    return release.works_before_run if is_our_lite(path) else find_provided_target(path) in LITE_CLASS_TARGETS


def is_wrapper_class(path: str) -> bool:
    return path.endswith(("wrappers._LiteModule", "lite._LiteModule", "wrappers._FabricModule"))


def is_seed_everything(path: str) -> bool:
    return path.endswith(".seed_everything") and path.startswith(("lightning", "pytorch_lightning"))


def _is_part(path: str) -> bool:
    rest = _below(path, (*_TRAINERS, *_FABRICS))
    return rest is not None and rest.startswith(_PARTS)


@cache
def find_removed_class(path: str) -> type[RemovedClass] | None:
    """Return the removed class whose arguments the strategy, precision or accelerator at this path took."""
    name = path.rpartition(".")[2]
    name = SAME_AS.get(name, name) if is_in_fabric(path) else name
    is_record = name in legacy.__all__ and (_is_part(path) or path.startswith("fabric_compat.legacy."))
    return getattr(legacy, name) if is_record else None


def find_fabric_class(record: type[RemovedClass]) -> tuple[Package, str] | None:
    """Return the Fabric class that a removed class is translated to, or `None` if it has no translation."""
    if issubclass(record, legacy.Accelerator):
        return "accelerators", "Accelerator" if record is legacy.Accelerator else accelerator_to_spec(record()).name
    package: Package = "strategies" if issubclass(record, legacy.Strategy) else "plugins"
    registry = STRATEGY_REGISTRY if package == "strategies" else PRECISION_REGISTRY
    name = registry.find_fabric_class(record) or vars(record).get("_successor")
    return (package, name) if name else None


def find_fabric_target(path: str) -> str | None:
    """Return, as `module:name`, where plain Fabric has a name that is not a strategy or precision class."""
    name = path.rpartition(".")[2]
    for pattern, module in _FABRICS_OWN.items():
        if _is_part(path) and re.fullmatch(pattern, name):
            return f"{module}:{name}"
    if is_our_lite(path):
        return f"{FABRIC}:Fabric"
    target = find_provided_target(path) or ":".join(path.rsplit(".", 1))
    if target.startswith("fabric_compat."):
        return _OURS_IN_FABRIC.get(target.partition(":")[2])
    return re.sub(r"^lightning_fabric\b", FABRIC, target)


def is_gone(module: str) -> bool:
    """Whether the installed Lightning lacks this old module. It is looked for on disk, not imported."""
    return (module in old_modules() or find_successor(module) is not None) and not is_installed(module)


@cache
def is_installed(module: str) -> bool:
    root, *rest = module.split(".")
    spec = find_spec(root)
    folders = (spec and spec.submodule_search_locations) or []
    return any(
        os.path.isdir(place := os.path.join(folder, *rest)) or os.path.isfile(f"{place}.py") for folder in folders
    )
