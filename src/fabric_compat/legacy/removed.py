"""What Lightning 1.x had and we do not provide, so that importing it gets an error that says so."""

from __future__ import annotations

from fabric_compat.legacy.paths import LITE_TO_FABRIC, TRAINER_TO_FABRIC

_LOOPS = "It was part of the Trainer's loop API. Use manual optimization, or write the loop with `Lite`."
_TRAINER = "It was a Trainer feature with no successor. Remove the import, or stay on Lightning 1.x for that part."
_UTILITY = "It was a helper with no successor. Copy what you need of it from your old release."
_FLAG = "It said whether a library was installed. Ask `importlib.util.find_spec` instead."
_METRICS = (
    "Only `Metric`, `Accuracy` and `functional.accuracy` are provided. The other metrics are in `torchmetrics` now."
)
_RESULTS = "Lightning 1.0 replaced result objects. Return the loss, and call `self.log`."
_APPS = "Lightning Apps has no successor. Remove the import and the code that needs it."

# Modules and names, as dotted paths below the Trainer's package.
_BELOW_TRAINER = {
    _LOOPS: """
        loops.Loop loops.FitLoop loops.EvaluationLoop loops.PredictionLoop loops.TrainingEpochLoop
        loops.TrainingBatchLoop loops.EvaluationEpochLoop loops.PredictionEpochLoop loops.OptimizerLoop
        loops.ManualOptimization loops.DataLoaderLoop loops.base loops.batch loops.dataloader loops.epoch
        loops.loop.Loop loops.fit_loop.FitLoop trainer.progress utilities.fetching
        loops.optimization.ManualOptimization loops.optimization.OptimizerLoop loops.optimization.manual_loop
        loops.optimization.optimizer_loop
    """,
    _TRAINER: """
        accelerators.IPUAccelerator accelerators.ipu accelerators.registry strategies.strategy_registry
        callbacks.GPUStatsMonitor callbacks.XLAStatsMonitor callbacks.QuantizationAwareTraining callbacks.quantization
        distributed loggers.NeptuneLogger overrides.base
        overrides.LightningDistributedModule overrides.LightningParallelModule overrides.data_parallel
        overrides.fairscale plugins.IPUPrecisionPlugin plugins.TrainingTypePluginsRegistry
        strategies.ColossalAIStrategy strategies.HivemindStrategy strategies.colossalai strategies.hivemind
        utilities.auto_restart utilities.argparse.add_argparse_args utilities.argparse.from_argparse_args
        callbacks.gpu_stats_monitor callbacks.xla_stats_monitor overrides.distributed.LightningDistributedModule
        plugins.ColossalAIPrecisionPlugin plugins.environments.BaguaEnvironment plugins.environments.bagua_environment
        plugins.plugins_registry plugins.precision.ColossalAIPrecisionPlugin plugins.precision.IPUPrecisionPlugin
        plugins.precision.colossalai plugins.precision.ipu plugins.precision.ipu_precision
        trainer.connectors.accelerator_connector.AcceleratorConnector
        trainer.connectors.checkpoint_connector.CheckpointConnector trainer.connectors.signal_connector.SignalConnector
        tuner.batch_size_scaling.scale_batch_size tuner.lr_finder.lr_find
        utilities.argparse.get_init_arguments_and_types utilities.argparse.parse_argparser
        utilities.argparse.parse_env_variables utilities.distributed.register_ddp_comm_hook
        utilities.exceptions.DeadlockDetectedException utilities.exceptions.ExitGracefullyException
    """,
    _UTILITY: """
        core.decorators core.memory core.saving.ModelIO utilities.AMPType utilities.AllGatherGrad utilities.DeviceType
        utilities.DistributedType utilities.enums.AMPType utilities.enums.DeviceType utilities.enums.DistributedType
        utilities.enums.PrecisionType utilities.data.get_len utilities.distributed.AllGatherGrad
        utilities.finite_checks utilities.memory.get_gpu_memory_map utilities.memory.get_model_size_mb utilities.meta
        utilities.metrics utilities.xla_device
        accelerators.gpu.get_nvidia_gpu_stats overrides.distributed.IndexBatchSamplerWrapper overrides.torch_distributed
        tuner.auto_gpu_select utilities.ModelSummaryMode utilities.apply_func.from_numpy
        utilities.apply_func.to_dtype_tensor utilities.device_parser.parse_cpu_cores
        utilities.device_parser.parse_tpu_cores utilities.distributed.tpu_distributed utilities.enums.ModelSummaryMode
        utilities.memory.get_memory_profile
    """,
    _METRICS: " ".join(
        f"metrics.{name}"
        for name in """
            compositional regression utils AUC AUROC AveragePrecision
            ConfusionMatrix ExplainedVariance F1 FBeta HammingDistance IoU MeanAbsoluteError MeanSquaredError
            MeanSquaredLogError MetricCollection PSNR Precision PrecisionRecallCurve R2Score ROC Recall SSIM StatScores
        """.split()  # noqa: SIM905
    ),
    _RESULTS: "TrainResult EvalResult core.step_result",
    _FLAG: " ".join(
        f"{module}._{library}_AVAILABLE"
        for module in ("utilities", "utilities.imports")
        for library in ("APEX", "DEEPSPEED", "FAIRSCALE", "HOROVOD", "HYDRA", "IPU", "TPU", "XLA")
    ),
}
_BELOW_1_8 = ("utilities.AMPType", "utilities.enums.AMPType", "utilities.enums.PrecisionType")
_APP_NAMES = """
    lightning.app lightning_app lightning.LightningApp lightning.LightningFlow lightning.LightningWork
    lightning.CloudCompute lightning.BuildConfig
"""

REMOVED = dict.fromkeys(_APP_NAMES.split(), _APPS) | {
    f"{trainer}.{path}": advice
    for trainer in TRAINER_TO_FABRIC
    for advice, paths in _BELOW_TRAINER.items()
    for path in paths.split()
}
REMOVED |= {f"{mirror}.{path}": _UTILITY for mirror in LITE_TO_FABRIC for path in _BELOW_1_8}


def explain_removal(path: str) -> str:
    return f"`{path}` was removed from Lightning, and fabric_compat does not provide it. {REMOVED[path]}"
