"""The removed strategy classes. `_successor` names the Fabric class that `isinstance` treats as the same thing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from fabric_compat.legacy.removed_class import RemovedClass

Signatures = Sequence[Sequence[str]]

HOOKS = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper")
_PARTS = ("checkpoint_io", "precision_plugin")
_CLUSTER = ("accelerator", "parallel_devices", "cluster_environment", *_PARTS)
_CLUSTER_15 = ("parallel_devices", "num_nodes", "cluster_environment", "checkpoint_io", "sync_batchnorm", *HOOKS)
_GROUP = ("process_group_backend", "timeout")
_ZERO = (
    *("zero_optimization", "stage", "remote_device", "offload_optimizer", "offload_parameters"),
    *("offload_params_device", "nvme_path", "params_buffer_count", "params_buffer_size", "max_in_cpu"),
    *("offload_optimizer_device", "optimizer_buffer_count", "block_size", "queue_depth", "single_submit"),
    *("overlap_events", "thread_count", "pin_memory", "sub_group_size", "contiguous_gradients", "overlap_comm"),
    *("allgather_partitions", "reduce_scatter", "allgather_bucket_size", "reduce_bucket_size"),
    *("zero_allow_untested_optimizer", "logging_batch_size_per_gpu", "config", "logging_level"),
)
_SCALING = (
    *("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
    *("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"),
    *("synchronize_checkpoint_boundary", "load_full_weights"),
)
DEEPSPEED_OPTIONS = (*_ZERO, *_SCALING)


class Strategy(RemovedClass):
    _successor = "Strategy"
    _signatures: ClassVar[Signatures] = (("accelerator", *_PARTS), ("checkpoint_io",))
    _renamed: ClassVar[Mapping[str, str]] = {"precision": "precision_plugin"}


class ParallelStrategy(Strategy):
    _successor = "ParallelStrategy"
    _signatures: ClassVar[Signatures] = (_CLUSTER, ("parallel_devices", "cluster_environment", "checkpoint_io"))


class DDPStrategy(ParallelStrategy):
    _successor = "DDPStrategy:popen"
    _takes_any_keyword = True
    _signatures: ClassVar[Signatures] = (
        (*_CLUSTER, *HOOKS, "model_averaging_period", *_GROUP),
        (*_CLUSTER, *_GROUP, "start_method"),
        (*_CLUSTER_15, "model_averaging_period"),
    )


class DDPSpawnStrategy(ParallelStrategy):
    _successor = "DDPStrategy:spawn"
    _takes_any_keyword = True
    _signatures: ClassVar[Signatures] = (
        (*_CLUSTER, *HOOKS, *_GROUP, "start_method"),
        (*_CLUSTER, *_GROUP, "start_method"),
        _CLUSTER_15,
    )


class DDPShardedStrategy(DDPStrategy):
    pass


class DDPSpawnShardedStrategy(DDPSpawnStrategy):
    pass


class DataParallelStrategy(ParallelStrategy):
    _successor = "DataParallelStrategy"
    _signatures: ClassVar[Signatures] = (
        ("accelerator", "parallel_devices", *_PARTS),
        ("parallel_devices", "checkpoint_io"),
    )


class SingleDeviceStrategy(Strategy):
    _successor = "SingleDeviceStrategy"
    _signatures: ClassVar[Signatures] = (("device", "accelerator", *_PARTS), ("device", "checkpoint_io"))


class SingleTPUStrategy(SingleDeviceStrategy):
    _successor = "SingleDeviceXLAStrategy"
    _required = ("device",)
    _signatures: ClassVar[Signatures] = (
        ("device", "accelerator", *_PARTS, "debug"),
        ("device", "checkpoint_io", "debug"),
    )


class TPUSpawnStrategy(DDPSpawnStrategy):
    _successor = "XLAStrategy"
    _signatures: ClassVar[Signatures] = (
        ("accelerator", "parallel_devices", *_PARTS, "debug"),
        ("parallel_devices", "checkpoint_io", "debug"),
    )


class DeepSpeedStrategy(DDPStrategy):
    _successor = "DeepSpeedStrategy"
    _takes_any_keyword = False
    _signatures: ClassVar[Signatures] = (
        ("accelerator", *_ZERO, "parallel_devices", "cluster_environment", *_SCALING, _PARTS[1], _GROUP[0]),
        (*_ZERO, "num_nodes", "parallel_devices", "cluster_environment", *_SCALING),
    )


class TrainerOnlyStrategy(Strategy):
    """A strategy that only the Trainer had. A program can construct it, but `Lite` rejects it."""

    _takes_any_keyword = True

    def _bind(self, args: Sequence[object]) -> dict[str, object]:
        return {str(position): value for position, value in enumerate(args)}


class DDP2Strategy(TrainerOnlyStrategy):
    pass


class DDPFullyShardedStrategy(TrainerOnlyStrategy):
    pass


class DDPFullyShardedNativeStrategy(TrainerOnlyStrategy):
    pass


class HorovodStrategy(TrainerOnlyStrategy):
    pass


class BaguaStrategy(TrainerOnlyStrategy):
    pass


class IPUStrategy(TrainerOnlyStrategy):
    pass


# Until 1.5 strategies were called plugins. From 1.6 the old names took the new signatures, so each takes both.
class TrainingTypePlugin(Strategy):
    _successor = Strategy._successor


class ParallelPlugin(ParallelStrategy, TrainingTypePlugin):
    _successor = ParallelStrategy._successor


class DDPPlugin(DDPStrategy, ParallelPlugin):
    _successor = DDPStrategy._successor


class DDPSpawnPlugin(DDPSpawnStrategy, ParallelPlugin):
    _successor = DDPSpawnStrategy._successor


class DDPShardedPlugin(DDPShardedStrategy, DDPPlugin):
    pass


class DDPSpawnShardedPlugin(DDPSpawnShardedStrategy, DDPSpawnPlugin):
    pass


class DataParallelPlugin(DataParallelStrategy, ParallelPlugin):
    _successor = DataParallelStrategy._successor


class SingleDevicePlugin(SingleDeviceStrategy, TrainingTypePlugin):
    _successor = SingleDeviceStrategy._successor


class SingleTPUPlugin(SingleTPUStrategy, SingleDevicePlugin):
    _successor = SingleTPUStrategy._successor


class TPUSpawnPlugin(TPUSpawnStrategy, DDPSpawnPlugin):
    _successor = TPUSpawnStrategy._successor


class DeepSpeedPlugin(DeepSpeedStrategy, DDPPlugin):
    _successor = DeepSpeedStrategy._successor


class DDP2Plugin(DDP2Strategy):
    pass


class DDPFullyShardedPlugin(DDPFullyShardedStrategy):
    pass


class HorovodPlugin(HorovodStrategy):
    pass


class IPUPlugin(IPUStrategy):
    pass
