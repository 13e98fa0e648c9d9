"""What Lightning 1.x had and we do not provide, so that importing it gets an error that says so."""

from __future__ import annotations

from fabric_compat.legacy._paths import COPIES

_LOOPS = "It was part of the Trainer's loop API. Write the loop in `run` instead."
_TRAINER = "It was a Trainer feature that Lite never used. Remove the import, or stay on Lightning 1.x for that part."
_UTILITY = "It was a helper with no successor. Copy what you need of it from your old release."
_APPS = "Lightning Apps has no successor. Remove the import and the code that needs it."

# Modules and names, as dotted paths below the Trainer's package.
_BELOW_TRAINER = {
    _LOOPS: """
        loops.Loop loops.FitLoop loops.EvaluationLoop loops.PredictionLoop loops.TrainingEpochLoop
        loops.TrainingBatchLoop loops.EvaluationEpochLoop loops.PredictionEpochLoop loops.OptimizerLoop
        loops.ManualOptimization loops.DataLoaderLoop loops.base loops.batch loops.dataloader loops.epoch
        loops.loop.Loop loops.fit_loop.FitLoop trainer.progress trainer.supporters utilities.fetching
    """,
    _TRAINER: """
        accelerators.HPUAccelerator accelerators.IPUAccelerator accelerators.hpu accelerators.ipu
        callbacks.GPUStatsMonitor callbacks.XLAStatsMonitor callbacks.QuantizationAwareTraining callbacks.quantization
        distributed loggers.NeptuneLogger loggers.TestTubeLogger loggers.test_tube overrides.base
        overrides.LightningDistributedModule overrides.LightningParallelModule overrides.data_parallel
        overrides.fairscale plugins.IPUPrecisionPlugin plugins.TrainingTypePluginsRegistry
        strategies.ColossalAIStrategy strategies.HivemindStrategy strategies.colossalai strategies.hivemind
        utilities.auto_restart utilities.argparse.add_argparse_args utilities.argparse.from_argparse_args
        utilities.cli.CALLBACK_REGISTRY utilities.cli.DATAMODULE_REGISTRY utilities.cli.LOGGER_REGISTRY
        utilities.cli.LR_SCHEDULER_REGISTRY utilities.cli.MODEL_REGISTRY utilities.cli.OPTIMIZER_REGISTRY
    """,
    _UTILITY: """
        core.decorators core.memory core.saving.ModelIO utilities.AMPType utilities.AllGatherGrad utilities.DeviceType
        utilities.DistributedType utilities.enums.AMPType utilities.enums.DeviceType utilities.enums.DistributedType
        utilities.enums.PrecisionType utilities.data.get_len utilities.distributed.AllGatherGrad
        utilities.finite_checks utilities.memory.get_gpu_memory_map utilities.memory.get_model_size_mb utilities.meta
        utilities.metrics utilities.parsing.str_to_bool utilities.xla_device
    """,
}
_APP_NAMES = """
    lightning.app lightning_app lightning.LightningApp lightning.LightningFlow lightning.LightningWork
    lightning.CloudCompute lightning.BuildConfig
"""

REMOVED = dict.fromkeys(_APP_NAMES.split(), _APPS) | {
    f"{trainer}.{path}": advice
    for trainer in COPIES
    for advice, paths in _BELOW_TRAINER.items()
    for path in paths.split()
}


def refusal(path: str) -> str:
    return f"`{path}` was removed from Lightning, and fabric_compat does not provide it. {REMOVED[path]}"
