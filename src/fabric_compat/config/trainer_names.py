"""The Trainer's arguments and hooks that Lightning 2 removed, with what to use instead."""

from fabric_compat.config.series import list_series

REMOVED_ARGUMENTS = {
    **dict.fromkeys(("amp_backend", "amp_level"), '`precision="16-mixed"` alone'),
    "auto_lr_find": "`Tuner(trainer).lr_find(model)`",
    "auto_scale_batch_size": "`Tuner(trainer).scale_batch_size(model)`",
    "automatic_optimization": "the attribute of that name on the model",
    "auto_select_gpus": "`devices=find_usable_cuda_devices(count)`",
    "checkpoint_callback": "`enable_checkpointing=`",
    "enable_pl_optimizer": "`self.optimizers(use_pl_optimizer=...)`",
    "flush_logs_every_n_steps": "the logger's own argument",
    "ipus": "the `lightning-graphcore` package",
    "log_gpu_memory": "the `DeviceStatsMonitor` callback",
    "move_metrics_to_cpu": "`compute_on_cpu=True` on each metric",
    "multiple_trainloader_mode": "`CombinedLoader(loaders, mode=...)`",
    "prepare_data_per_node": "the attribute of that name on the data module",
    **dict.fromkeys(("process_position", "progress_bar_refresh_rate"), "the `TQDMProgressBar` callback"),
    "reload_dataloaders_every_epoch": "`reload_dataloaders_every_n_epochs=1`",
    "replace_sampler_ddp": "`use_distributed_sampler=`",
    "resume_from_checkpoint": "`trainer.fit(..., ckpt_path=...)`",
    "stochastic_weight_avg": "the `StochasticWeightAveraging` callback",
    "terminate_on_nan": "`detect_anomaly=True`",
    "track_grad_norm": "`grad_norm` in the hook `on_before_optimizer_step`",
    "truncated_bptt_steps": "manual optimization, and split each batch yourself",
    "weights_save_path": "`ModelCheckpoint(dirpath=...)`",
    "weights_summary": "the `ModelSummary` callback",
}

REMOVED_HOOKS = {
    "training_epoch_end": "`on_train_epoch_end`, and collect the outputs yourself",
    "validation_epoch_end": "`on_validation_epoch_end`, and collect the outputs yourself",
    "test_epoch_end": "`on_test_epoch_end`, and collect the outputs yourself",
    "training_step_end": "`on_train_batch_end`",
    "validation_step_end": "`on_validation_batch_end`",
    "test_step_end": "`on_test_batch_end`",
    "get_progress_bar_dict": "`get_metrics` of the progress bar",
    "on_batch_start": "`on_train_batch_start`",
    "on_batch_end": "`on_train_batch_end`",
    "on_epoch_start": "`on_train_epoch_start` and its relatives",
    "on_epoch_end": "`on_train_epoch_end` and its relatives",
    "on_keyboard_interrupt": "`on_exception`",
    **dict.fromkeys(("on_init_start", "on_init_end", "on_configure_sharded_model"), "`setup`"),
    **dict.fromkeys(("on_pretrain_routine_start", "on_pretrain_routine_end"), "`on_fit_start`"),
    "tbptt_split_batch": "manual optimization",
    "on_before_accelerator_backend_setup": "`setup`",
    "on_hpc_save": "`on_save_checkpoint`",
    "on_hpc_load": "`on_load_checkpoint`",
    "log_grad_norm": "`self.log_dict` in `on_before_optimizer_step`",
    **{f"on_{stage}_dataloader": f"`{stage}_dataloader`" for stage in ("train", "val", "test", "predict")},
    **dict.fromkeys(("add_to_queue", "get_from_queue"), "a file that rank 0 writes"),
    "on_post_move_to_device": "weights that are tied in `__init__`",
}

# The first and last release that called a removed hook. Any other was called by all of 1.x.
HOOK_RELEASES = {
    **dict.fromkeys(("on_batch_start", "on_batch_end", "on_epoch_start", "on_epoch_end"), ("1.0", "1.7")),
    **dict.fromkeys(("on_init_start", "on_init_end", "on_hpc_save", "on_hpc_load"), ("1.0", "1.7")),
    **dict.fromkeys(("on_pretrain_routine_start", "on_pretrain_routine_end"), ("1.0", "1.7")),
    **dict.fromkeys(("get_progress_bar_dict", "on_keyboard_interrupt"), ("1.0", "1.6")),
    **{f"on_{stage}_dataloader": ("1.3", "1.6") for stage in ("train", "val", "test", "predict")},
    **dict.fromkeys(("add_to_queue", "get_from_queue"), ("1.4", "1.6")),
    "on_before_accelerator_backend_setup": ("1.2", "1.7"),
    "on_configure_sharded_model": ("1.3", "1.7"),
    "on_post_move_to_device": ("1.2", "1.6"),
    "log_grad_norm": ("1.4", "1.9"),
}
# These became `accelerator`, `devices` and `strategy`.
HARDWARE_ARGUMENTS = ("gpus", "tpu_cores", "num_processes", "distributed_backend")
# The Trainer's attributes whose values are still there, each with its path from today's Trainer.
MOVED_ATTRIBUTES = {
    "running_sanity_check": "sanity_checking",
    "training_type_plugin": "strategy",
    "root_device": "strategy.root_device",
    "batch_idx": "fit_loop.batch_idx",
    "total_batch_idx": "fit_loop.total_batch_idx",
    "logger_connector": "_logger_connector",
    **dict.fromkeys(("num_processes", "devices"), "num_devices"),
    **dict.fromkeys(("validated_ckpt_path", "tested_ckpt_path", "predicted_ckpt_path"), "ckpt_path"),
}

# The arguments that the old classes took by position.
_SAVING_POSITIONS = ("monitor", "verbose", "save_last", "save_top_k", "save_weights_only", "mode")
CHECKPOINT_POSITIONS = ("dirpath", "filename", *_SAVING_POSITIONS)
CHECKPOINT_POSITIONS_WITH_FILEPATH = ("filepath", *_SAVING_POSITIONS, "period")
STOPPING_POSITIONS = ("monitor", "min_delta", "patience", "verbose", "mode")
DATA_MODULE_ARGUMENTS = ("train_transforms", "val_transforms", "test_transforms", "dims")
# The old names of `ModelCheckpoint(every_n_epochs=...)`. The later one wins.
CHECKPOINT_INTERVALS = ("every_n_val_epochs", "period")
STAGES = ("fit", "validate", "test", "predict")
SUMMARY_DEPTHS = {"top": 1, "full": -1}


def name_flag(hook: str, stage: object = None) -> str:
    """Return the attribute in which a data module remembered that a hook has run."""
    return "has_prepared_data" if hook == "prepare_data" else f"has_{hook}_{stage}"


DATA_MODULE_FLAGS = (
    name_flag("prepare_data"),
    *(name_flag(hook, stage) for hook in ("setup", "teardown") for stage in STAGES),
)


def list_releases_calling(hook: str) -> tuple[str, ...]:
    """Return the releases that called a removed hook."""
    return list_series(*HOOK_RELEASES.get(hook, ("1.0", "1.9")))
