"""The data that the templates copy from the tables which `run` uses."""

from __future__ import annotations

from types import SimpleNamespace

from fabric_compat.config.releases import KEY_PREFIX_PATTERN, Release
from fabric_compat.config.trainer_arguments import list_arguments
from fabric_compat.config.trainer_names import REMOVED_ARGUMENTS
from fabric_compat.translate.flags import OLD_PRECISIONS, OLD_STRATEGIES

_SUFFIX = "_find_unused_parameters_false"
# The removed flags of the Trainer that changed no result, or only that of `tune`, which gets a finding of its own.
IGNORED_FLAGS = (
    *("amp_level", "auto_lr_find", "auto_scale_batch_size", "enable_pl_optimizer", "flush_logs_every_n_steps"),
    *("log_gpu_memory", "move_metrics_to_cpu", "process_position"),
)
# Those that `trainer_flags` translates. The rest are refused unless they have their defaults.
_TRANSLATED_FLAGS = (
    *("auto_select_gpus", "checkpoint_callback", "progress_bar_refresh_rate", "reload_dataloaders_every_epoch"),
    *("replace_sampler_ddp", "resume_from_checkpoint", "track_grad_norm", "weights_summary"),
)
REFUSED_FLAGS = tuple(name for name in REMOVED_ARGUMENTS if name not in (*IGNORED_FLAGS, *_TRANSLATED_FLAGS))


def build_tables(release: Release) -> SimpleNamespace:
    """Return what a template reads from `tables`."""
    arguments = list_arguments(release.name) if release.has_old_trainer else {}
    usual = {
        "amp_backend": "native",
        "automatic_optimization": True,
        "prepare_data_per_node": True,
        "terminate_on_nan": False,
    }
    return SimpleNamespace(
        trainer_options={name: (row.default, row.kind) for name, row in arguments.items() if row.kind},
        ignored_flags=[name for name in IGNORED_FLAGS if name in arguments],
        refused_flags={name: usual.get(name, arguments[name].default) for name in REFUSED_FLAGS if name in arguments},
        read_none=("check_val_every_n_epoch", "logger"),
        key_prefix_pattern=KEY_PREFIX_PATTERN,
        mixed_precisions={16: OLD_PRECISIONS["16"], "16": OLD_PRECISIONS["16"], "bf16": OLD_PRECISIONS["bf16"]},
        renamed_strategies={old: new for old, new in OLD_STRATEGIES.items() if not old.endswith(_SUFFIX)},
        reseeding_starts=list(release.reseeds_on_start),
    )
