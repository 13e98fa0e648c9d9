"""The old import paths, and the object that each leads to today.

This is plain data; a target is `"module:attribute"`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

Names = Mapping[str, str]

# Lightning is installed twice. Each copy's Trainer package, and the Fabric package that it is built on.
TRAINER_TO_FABRIC = {"pytorch_lightning": "lightning_fabric", "lightning.pytorch": "lightning.fabric"}
# The packages of 1.8. What they do not list below is looked up at the same path in their successor.
LITE_TO_FABRIC = {"lightning_lite": "lightning_fabric", "lightning.lite": "lightning.fabric"}
EVERYTHING_ELSE = "*"


def _from(module: str, names: str = "", **renamed: str) -> dict[str, str]:
    return {name: f"{module}:{now}" for name, now in ({name: name for name in names.split()} | renamed).items()}


def _from_legacy(names: str = "", **renamed: str) -> dict[str, str]:
    return _from("fabric_compat.legacy", names, **renamed)


def _moved(module: str) -> dict[str, str]:
    return {EVERYTHING_ELSE: module}


def _package(path: str, modules: Mapping[str, Names], *also: str) -> dict[str, Names]:
    """Return the table of a package's modules. The package, and those in `also`, offer all their names too."""
    together = {name: target for names in modules.values() for name, target in names.items()}
    return {f"{path}.{module}": names for module, names in modules.items()} | dict.fromkeys((path, *also), together)


_LITE = "fabric_compat.lite"
_OLD_TRAINER = "fabric_compat.trainer"
TRAINER_CLASSES = {
    "pytorch_lightning": f"{_OLD_TRAINER}.standalone:Trainer",
    "lightning.pytorch": f"{_OLD_TRAINER}.unified:Trainer",
}
_TEST_TUBE = _from(f"{_OLD_TRAINER}.test_tube", "TestTubeLogger")
LIGHTNING_METRICS = "fabric_compat.bridges.torchmetrics._lightning_metrics"
_ACCURACY = _from(LIGHTNING_METRICS, "accuracy")
_REGISTRIES = {
    f"{kind}_REGISTRY": f"{_OLD_TRAINER}.classes.cli:REGISTRY"
    for kind in ("CALLBACK", "DATAMODULE", "LOGGER", "LR_SCHEDULER", "MODEL", "OPTIMIZER")
}
_SEEDING = "fabric_compat.bridges.lightning.seeding"
_HELPERS = "fabric_compat.bridges.lightning.old_helpers"
_WRAPPERS = {
    **_from(f"{_LITE}._module", "_LiteModule"),
    **_from(f"{_LITE}._optimizer", "_LiteOptimizer"),
    **_from(f"{_LITE}._loader", "_LiteDataLoader"),
}
# The classes that stand in when a pickle names a wrapper that cannot be loaded as it was saved.
PICKLE_STAND_INS = {
    "torch.nn.parallel.distributed.DistributedDataParallel": f"{_LITE}._module:SavedDDP",
    "lightning_fabric.wrappers._FabricModule": _WRAPPERS["_LiteModule"],
    "lightning.fabric.wrappers._FabricModule": _WRAPPERS["_LiteModule"],
}
_SEED = _from(_SEEDING, "seed_everything")
_WORKER_SEED = _from(_SEEDING, pl_worker_init_function="seed_worker")
_TRAINER_LITE = _from(f"{_LITE}._old_classes", "LightningLite")
_STANDALONE_LITE = _from(f"{_LITE}._old_classes", LightningLite="StandaloneLite")
LITE_CLASS_TARGETS = (*_TRAINER_LITE.values(), *_STANDALONE_LITE.values())
_RANK_ZERO = _from(
    "{trainer}.utilities.rank_zero",
    "rank_zero_only rank_zero_debug rank_zero_info rank_zero_warn rank_zero_deprecation",
)
_LOGGER_BASES = _from("{trainer}.loggers.logger", LightningLoggerBase="Logger") | _from(_HELPERS, "LoggerCollection")
_DEVICE_MIXIN = _from("{fabric}.utilities.device_dtype_mixin", DeviceDtypeModuleMixin="_DeviceDtypeModuleMixin")
_PROGRESS_BAR = _from("{trainer}.callbacks", ProgressBarBase="ProgressBar")
_SYNC_BATCH_NORM = _from("{trainer}.plugins.layer_sync", NativeSyncBatchNorm="TorchSyncBatchNorm")
_PROFILER_BASE = _from("{trainer}.profilers", AbstractProfiler="Profiler", BaseProfiler="Profiler")
_FLATTEN = _from(_HELPERS, "flatten_dict")
_IMPORT_CHECKS = _from(
    "lightning_utilities.core.imports",
    _compare_version="compare_version",
    _module_available="module_available",
    _package_available="package_available",
)

_STRATEGY_CLASSES = {
    "ddp2": "DDP2",
    "ddp_spawn": "DDPSpawn",
    "dp": "DataParallel",
    "fully_sharded": "DDPFullySharded",
    "horovod": "Horovod",
    "ipu": "IPU",
    "sharded": "DDPSharded",
    "sharded_spawn": "DDPSpawnSharded",
    "single_tpu": "SingleTPU",
    "tpu_spawn": "TPUSpawn",
}
_PLUGIN_CLASSES = {
    **_STRATEGY_CLASSES,
    "ddp": "DDP",
    "deepspeed": "DeepSpeed",
    "parallel": "Parallel",
    "single_device": "SingleDevice",
    "training_type_plugin": "TrainingType",
}
_TRAINER_PRECISIONS = {
    "apex_amp": _from_legacy("ApexMixedPrecisionPlugin"),
    "deepspeed_precision": _from("{trainer}.plugins", "DeepSpeedPrecisionPlugin"),
    "fsdp_native_native_amp": _from_legacy("FullyShardedNativeNativeMixedPrecisionPlugin"),
    "fully_sharded_native_amp": _from_legacy("FullyShardedNativeMixedPrecisionPlugin"),
    "mixed": _from_legacy("MixedPrecisionPlugin"),
    "native_amp": _from_legacy("NativeMixedPrecisionPlugin") | _from("{trainer}.plugins", "MixedPrecisionPlugin"),
    "sharded_native_amp": _from_legacy("ShardedNativeMixedPrecisionPlugin"),
}
_TRAINER: Mapping[str, Names] = {
    "": {},
    "lite": _TRAINER_LITE,
    "lite.lite": _TRAINER_LITE | _WRAPPERS,
    "lite.wrappers": _WRAPPERS,
    **_package("accelerators", {"gpu": _from_legacy("GPUAccelerator")}),
    **_package(
        "strategies",
        {
            **{module: _from_legacy(f"{name}Strategy") for module, name in _STRATEGY_CLASSES.items()},
            "bagua": _from_legacy("BaguaStrategy"),
            "fully_sharded_native": _from_legacy("DDPFullyShardedNativeStrategy"),
        },
    ),
    **(
        _plugins := _package(
            "plugins.training_type", {k: _from_legacy(f"{v}Plugin") for k, v in _PLUGIN_CLASSES.items()}
        )
    ),
    **(_precisions := _package("plugins.precision", _TRAINER_PRECISIONS)),
    "plugins": {
        **_plugins["plugins.training_type"],
        **_precisions["plugins.precision"],
        **_from(_HELPERS, PLUGIN="PLUGIN_INPUT", PLUGIN_INPUT="PLUGIN_INPUT"),
        **_SYNC_BATCH_NORM,
    },
    "plugins.layer_sync": _SYNC_BATCH_NORM,
    "plugins.environments": {},
    "plugins.environments.cluster_environment": _moved("{fabric}.plugins.environments.cluster_environment"),
    **{
        f"plugins.environments.{name}_environment": _moved(f"{{fabric}}.plugins.environments.{name}")
        for name in ("kubeflow", "lightning", "lsf", "slurm", "torchelastic", "xla")
    },
    "callbacks": _PROGRESS_BAR,
    "callbacks.base": _moved("{trainer}.callbacks.callback"),
    "callbacks.progress": _PROGRESS_BAR,
    "callbacks.progress.progress": _PROGRESS_BAR | _moved("{trainer}.callbacks.progress"),
    "callbacks.progress.base": _PROGRESS_BAR | _moved("{trainer}.callbacks.progress.progress_bar"),
    "core": {},
    "core.lightning": _moved("{trainer}.core.module"),
    **_package("core.mixins", {"device_dtype_mixin": _DEVICE_MIXIN}),
    "loggers": _LOGGER_BASES | _TEST_TUBE,
    "loggers.test_tube": _TEST_TUBE,
    "loggers.base": _LOGGER_BASES | _moved("{trainer}.loggers.logger"),
    "loggers.logger": _from(_HELPERS, "LoggerCollection"),
    **_package(
        "metrics",
        {
            "metric": _from("fabric_compat.metrics", "Metric"),
            "classification": _from(LIGHTNING_METRICS, "Accuracy"),
        },
    ),
    **dict.fromkeys(("metrics.functional", "metrics.functional.classification"), _ACCURACY),
    "trainer.supporters": _from("{trainer}.utilities.combined_loader", "CombinedLoader"),
    "overrides.distributed": _from("fabric_compat.data.samplers", DistributedSamplerWrapper="OldSamplerWrapper"),
    **dict.fromkeys(
        ("profiler", "profiler.base", "profiler.profilers"), _PROFILER_BASE | _moved("{trainer}.profilers")
    ),
    **{
        f"profiler.{name}": _moved(f"{{trainer}}.profilers.{name}")
        for name in ("advanced", "profiler", "pytorch", "simple", "xla")
    },
    **_package("profilers", {"base": _PROFILER_BASE}),
    "utilities": _FLATTEN | _from("lightning_utilities.core.imports", _module_available="module_available"),
    "utilities.apply_func": {
        **_from("lightning_utilities.core.apply_func", "apply_to_collection apply_to_collections"),
        **_from("{fabric}.utilities.apply_func", TransferableDataType="_TransferableDataType"),
        **_moved("{fabric}.utilities.apply_func"),
    },
    "utilities.cli": _REGISTRIES | _moved("{trainer}.cli"),
    "utilities.cloud_io": _from(_HELPERS, "atomic_save load") | _from("{fabric}.utilities.cloud_io", "get_filesystem"),
    "utilities.data": _from("{fabric}.utilities.data", "has_len"),
    "utilities.device_dtype_mixin": _DEVICE_MIXIN,
    "utilities.device_parser": {
        **_from(_HELPERS, "parse_gpu_ids"),
        **_from("{fabric}.accelerators.cuda", "is_cuda_available num_cuda_devices"),
        **_from("{fabric}.utilities.device_parser", determine_root_gpu_device="_determine_root_gpu_device"),
    },
    "utilities.distributed": {
        **_RANK_ZERO,
        **_from(
            "{fabric}.utilities.distributed",
            "ReduceOp group",
            all_gather_ddp_if_available="_all_gather_ddp_if_available",
            distributed_available="_distributed_is_initialized",
            gather_all_tensors="_gather_all_tensors",
            get_default_process_group_backend_for_device="_get_default_process_group_backend_for_device",
            init_dist_connection="_init_dist_connection",
            sync_ddp="_sync_ddp",
            sync_ddp_if_available="_sync_ddp_if_available",
        ),
    },
    "utilities.imports": _IMPORT_CHECKS,
    "utilities.logger": _moved("{fabric}.utilities.logger"),
    "utilities.optimizer": _from(
        "{fabric}.utilities.optimizer",
        optimizer_to_device="_optimizer_to_device",
        optimizers_to_device="_optimizers_to_device",
    ),
    "utilities.parsing": _FLATTEN
    | _from(f"{_OLD_TRAINER}.options", "str_to_bool str_to_bool_or_int str_to_bool_or_str"),
    "utilities.seed": _SEED
    | _WORKER_SEED
    | _from("{fabric}.utilities.seed", "reset_seed max_seed_value min_seed_value"),
    "utilities.types": _from(_HELPERS, "EPOCH_OUTPUT") | _from("{fabric}.utilities.types", "_PATH"),
    "utilities.warnings": _RANK_ZERO
    | _from("{trainer}.utilities.rank_zero", "LightningDeprecationWarning WarningCache"),
}

_FABRIC: Mapping[str, Names] = {
    **{package: {} for package in ("accelerators", "plugins", "plugins.precision")},
    "plugins.precision.native_amp": _from("{fabric}.plugins", "MixedPrecision"),
    **_package("strategies", {"ddp_spawn": _from_legacy("DDPSpawnStrategy")}),
    "utilities.distributed": _from(
        "{fabric}.utilities.distributed", _distributed_available="_distributed_is_initialized"
    ),
    "utilities.types": _from("torch.optim.lr_scheduler", "LRScheduler ReduceLROnPlateau", _LRScheduler="LRScheduler"),
}

_STANDALONE: Mapping[str, Names] = {
    "": _STANDALONE_LITE | _SEED,
    "lite": _STANDALONE_LITE | _WRAPPERS,
    "wrappers": _WRAPPERS,
    **_package("accelerators", {"tpu": _from_legacy("TPUAccelerator")}),
    **_package(
        "plugins.precision",
        {
            "deepspeed": _from_legacy("DeepSpeedPrecision"),
            "native_amp": _from_legacy("NativeMixedPrecision"),
            "tpu": _from_legacy("TPUPrecision"),
            "tpu_bf16": _from_legacy("TPUBf16Precision"),
        },
        "plugins",
    ),
    **_package(
        "strategies",
        {
            "ddp_spawn": _from_legacy("DDPSpawnStrategy"),
            "fairscale": _from_legacy("DDPShardedStrategy DDPSpawnShardedStrategy"),
            "single_tpu": _from_legacy("SingleTPUStrategy"),
        },
    ),
    "utilities.seed": _SEED | _WORKER_SEED,
}


@dataclass(frozen=True)
class Rebinding:
    """A name that Lightning still has but that behaves differently.

    `behaviour` is the `Release` field that restores it.
    """

    behaviour: str
    target: str

    def resolve_for(self, module: str) -> object:
        """Return the old object. `module` defines today's, and so tells which copy of Lightning is meant."""
        package = "pytorch_lightning" if module.startswith("pytorch_lightning") else "lightning.pytorch"
        return resolve(self.target.format(trainer=package, old_trainer=TRAINER_CLASSES[package]))


def _when(behaviour: str, names: Names) -> dict[str, Rebinding]:
    return {name: Rebinding(behaviour, target) for name, target in names.items()}


# These apply to whichever of Lightning's modules has the name.
REBINDINGS = {
    **_when("picks_random_seed", _SEED),
    **_when("seeds_workers_by_seed_sequence", _WORKER_SEED),
    **_when("has_old_fabric", _from(f"{_LITE}._old_classes", "Fabric")),
    **_when("has_old_trainer", {"Trainer": "{old_trainer}"}),
    **_when("has_tqdm_progress_bar", _from("{trainer}.callbacks", ProgressBar="TQDMProgressBar")),
    **_when("has_old_fabric", {name.replace("Lite", "Fabric"): target for name, target in _WRAPPERS.items()}),
    **_when(
        "counts_tpu_cores_from_one",
        _from_legacy("SingleTPUStrategy TPUAccelerator TPUPrecision TPUBf16Precision TPUPrecisionPlugin")
        | _from_legacy("TPUBf16PrecisionPlugin"),
    ),
}


def _expand_tables() -> Iterator[tuple[str, Names]]:
    yield "lightning", _STANDALONE_LITE
    for (trainer, fabric), mirror in zip(TRAINER_TO_FABRIC.items(), LITE_TO_FABRIC, strict=True):
        for root, table in ((trainer, _TRAINER), (fabric, _FABRIC), (mirror, _STANDALONE)):
            for path, names in table.items():
                targets = {name: target.format(trainer=trainer, fabric=fabric) for name, target in names.items()}
                yield f"{root}.{path}".rstrip("."), targets


@cache
def old_modules() -> Mapping[str, Names]:
    """Return each module that lost names or is gone, with the names that we provide in it."""
    return dict(_expand_tables())


def find_successor(module: str) -> str | None:
    """Return the module that has the rest of an old module's names, if there is one."""
    for mirror, successor in LITE_TO_FABRIC.items():
        if module == mirror or module.startswith(f"{mirror}."):
            return successor + module.removeprefix(mirror)
    return old_modules().get(module, {}).get(EVERYTHING_ELSE)


def locate(module: str, name: str) -> str | None:
    """Return the target of an old name. A name that is only assumed to be in the successor module may not exist."""
    successor = find_successor(module)
    return old_modules().get(module, {}).get(name) or (successor and f"{successor}:{name}")


def resolve(target: str) -> Any:
    """Import the target. Returns `None` if it does not exist."""
    module, _, name = target.partition(":")
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if error.name is None or not module.startswith(error.name):
            raise
        return None
