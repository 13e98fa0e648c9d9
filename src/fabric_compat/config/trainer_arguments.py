"""The arguments of each old Trainer, with their defaults and how `add_argparse_args` read them. This is plain data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from fabric_compat.config.series import list_series


@dataclass(frozen=True)
class Argument:
    """An argument from release `first` to `last`. `kind` says how its option was read, or is empty if it had none."""

    name: str
    first: str
    last: str
    default: object
    kind: str


_ROWS = (
    ("logger", "1.0", "1.9", True, "bool"),
    ("checkpoint_callback", "1.0", "1.4", True, "bool"),
    ("checkpoint_callback", "1.5", "1.6", None, "bool"),
    ("enable_checkpointing", "1.5", "1.9", True, "bool"),
    ("callbacks", "1.0", "1.9", None, ""),
    ("default_root_dir", "1.0", "1.9", None, "str"),
    ("gradient_clip_val", "1.0", "1.2", 0, "float"),
    ("gradient_clip_val", "1.3", "1.4", 0.0, "float"),
    ("gradient_clip_val", "1.5", "1.9", None, "number"),
    ("gradient_clip_algorithm", "1.3", "1.4", "norm", "str"),
    ("gradient_clip_algorithm", "1.5", "1.9", None, "str"),
    ("process_position", "1.0", "1.6", 0, "int"),
    ("num_nodes", "1.0", "1.9", 1, "int"),
    ("num_processes", "1.0", "1.5", 1, "int"),
    ("num_processes", "1.6", "1.9", None, "int"),
    ("devices", "1.4", "1.9", None, "str"),
    ("gpus", "1.0", "1.9", None, "devices"),
    ("auto_select_gpus", "1.0", "1.8", False, "bool"),
    ("auto_select_gpus", "1.9", "1.9", None, "bool"),
    ("tpu_cores", "1.0", "1.9", None, "devices"),
    ("ipus", "1.4", "1.9", None, "int"),
    ("log_gpu_memory", "1.0", "1.6", None, "str"),
    ("progress_bar_refresh_rate", "1.0", "1.1", 1, "int"),
    ("progress_bar_refresh_rate", "1.2", "1.6", None, "int"),
    ("enable_progress_bar", "1.5", "1.9", True, "bool"),
    ("overfit_batches", "1.0", "1.9", 0.0, "number"),
    ("track_grad_norm", "1.0", "1.9", -1, "float"),
    ("check_val_every_n_epoch", "1.0", "1.9", 1, "int"),
    ("fast_dev_run", "1.0", "1.9", False, "bool or int"),
    ("accumulate_grad_batches", "1.0", "1.4", 1, "int"),
    ("accumulate_grad_batches", "1.5", "1.9", None, "int"),
    ("max_epochs", "1.0", "1.1", 1000, "int"),
    ("max_epochs", "1.2", "1.9", None, "int"),
    ("min_epochs", "1.0", "1.1", 1, "int"),
    ("min_epochs", "1.2", "1.9", None, "int"),
    ("max_steps", "1.0", "1.4", None, "int"),
    ("max_steps", "1.5", "1.9", -1, "int"),
    ("min_steps", "1.0", "1.9", None, "int"),
    ("max_time", "1.3", "1.9", None, "str"),
    ("limit_train_batches", "1.0", "1.5", 1.0, "number"),
    ("limit_train_batches", "1.6", "1.9", None, "number"),
    ("limit_val_batches", "1.0", "1.5", 1.0, "number"),
    ("limit_val_batches", "1.6", "1.9", None, "number"),
    ("limit_test_batches", "1.0", "1.5", 1.0, "number"),
    ("limit_test_batches", "1.6", "1.9", None, "number"),
    ("limit_predict_batches", "1.2", "1.5", 1.0, "number"),
    ("limit_predict_batches", "1.6", "1.9", None, "number"),
    ("val_check_interval", "1.0", "1.5", 1.0, "number"),
    ("val_check_interval", "1.6", "1.9", None, "number"),
    ("flush_logs_every_n_steps", "1.0", "1.4", 100, "int"),
    ("flush_logs_every_n_steps", "1.5", "1.6", None, "int"),
    ("log_every_n_steps", "1.0", "1.9", 50, "int"),
    ("accelerator", "1.0", "1.9", None, "str"),
    ("strategy", "1.5", "1.9", None, "str"),
    ("sync_batchnorm", "1.0", "1.9", False, "bool"),
    ("precision", "1.0", "1.9", 32, "int or str"),
    ("enable_model_summary", "1.5", "1.9", True, "bool"),
    ("weights_summary", "1.0", "1.6", "top", "str"),
    ("weights_save_path", "1.0", "1.7", None, "str"),
    ("num_sanity_val_steps", "1.0", "1.9", 2, "int"),
    ("truncated_bptt_steps", "1.0", "1.4", None, "int"),
    ("resume_from_checkpoint", "1.0", "1.9", None, "str"),
    ("profiler", "1.0", "1.2", None, "bool or str"),
    ("profiler", "1.3", "1.9", None, "str"),
    ("benchmark", "1.0", "1.5", False, "bool"),
    ("benchmark", "1.6", "1.9", None, "bool"),
    ("deterministic", "1.0", "1.5", False, "bool"),
    ("deterministic", "1.6", "1.8", None, "bool"),
    ("deterministic", "1.9", "1.9", None, ""),
    ("reload_dataloaders_every_n_epochs", "1.4", "1.9", 0, "int"),
    ("reload_dataloaders_every_epoch", "1.0", "1.5", False, "bool"),
    ("auto_lr_find", "1.0", "1.9", False, "bool or str"),
    ("replace_sampler_ddp", "1.0", "1.9", True, "bool"),
    ("detect_anomaly", "1.5", "1.9", False, "bool"),
    ("terminate_on_nan", "1.0", "1.4", False, "bool"),
    ("terminate_on_nan", "1.5", "1.6", None, "bool"),
    ("auto_scale_batch_size", "1.0", "1.9", False, "bool or str"),
    ("prepare_data_per_node", "1.0", "1.4", True, "bool"),
    ("prepare_data_per_node", "1.5", "1.6", None, "bool"),
    ("plugins", "1.0", "1.0", None, ""),
    ("plugins", "1.1", "1.9", None, "str"),
    ("amp_backend", "1.0", "1.8", "native", "str"),
    ("amp_backend", "1.9", "1.9", None, "str"),
    ("amp_level", "1.0", "1.4", "O2", "str"),
    ("amp_level", "1.5", "1.9", None, "str"),
    ("distributed_backend", "1.0", "1.4", None, "str"),
    ("automatic_optimization", "1.0", "1.0", True, "bool"),
    ("automatic_optimization", "1.1", "1.2", None, "bool"),
    ("move_metrics_to_cpu", "1.1", "1.9", False, "bool"),
    ("enable_pl_optimizer", "1.1", "1.2", None, "bool"),
    ("multiple_trainloader_mode", "1.2", "1.9", "max_size_cycle", "str"),
    ("stochastic_weight_avg", "1.2", "1.6", False, "bool"),
    ("inference_mode", "1.8", "1.9", True, "bool"),
)
ARGUMENTS = tuple(Argument(*row) for row in _ROWS)
# Today's Trainer takes these as well.
NEWER_ARGUMENTS = ("use_distributed_sampler", "barebones", "enable_autolog_hparams", "model_registry")


@cache
def list_arguments(release: str) -> dict[str, Argument]:
    """Return the arguments that a release's Trainer had, by name."""
    return {row.name: row for row in ARGUMENTS if release in list_series(row.first, row.last)}


def list_releases_with(name: str) -> tuple[str, ...]:
    """Return the 1.x releases whose Trainer had an argument."""
    return tuple(release for row in ARGUMENTS if row.name == name for release in list_series(row.first, row.last))


def is_default(name: str, value: object) -> bool:
    """Return whether some release had this value as the argument's default, so that passing it asks for nothing."""
    return any(row.name == name and type(value) is type(row.default) and value == row.default for row in ARGUMENTS)
