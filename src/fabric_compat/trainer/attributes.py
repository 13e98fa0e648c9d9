"""The attributes that the Trainer has lost, or that hold another value today."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

from fabric_compat.bridges.lightning.old_helpers import LoggerCollection
from fabric_compat.config.trainer_arguments import list_arguments
from fabric_compat.config.trainer_names import MOVED_ATTRIBUTES, REMOVED_ARGUMENTS
from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.checks import OLD_STEPS
from fabric_compat.trainer.hooks.signatures import find_optimizer_index
from fabric_compat.trainer.loader_views import list_loaders, view_training_loaders
from fabric_compat.trainer.loops.fit import FitLoop
from fabric_compat.trainer.state import get_state
from fabric_compat.translate.flags import OLD_PRECISIONS
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import Kwargs

# An old name, and the path from the Trainer to what it holds today.
_ALIASES = {
    **MOVED_ATTRIBUTES,
    **{f"{name}_connector": f"_{name}_connector" for name in ("accelerator", "checkpoint", "data", "signal")},
    "accelerator_backend": "strategy",
    "train_loop": "fit_loop",
    "should_rank_save_checkpoint": "is_global_zero",
    "replace_sampler_ddp": "_accelerator_connector.use_distributed_sampler",
    "reload_dataloaders_every_epoch": "reload_dataloaders_every_n_epochs",
    "lightning_optimizers": "strategy._lightning_optimizers",
    "data_parallel": "use_ddp",
}
_NEVER_TRUE = ("use_dp", "use_ddp2", "use_horovod", "tuning")


def _is_read_by_lightning() -> bool:
    """Return whether Lightning itself reads the property that calls this, and so needs today's value."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(("lightning.", "pytorch_lightning."))


class OldAttributes(trainer_bases.Trainer):
    fit_loop: FitLoop

    def __getattr__(self, name: str) -> object:
        if "_old_state" not in vars(self) or hasattr(type(self), name):
            return object.__getattribute__(self, name)  # Raises the property's own error.
        state = get_state(self)
        if name in _ALIASES:
            return attrgetter(_ALIASES[name])(self)
        if name in _NEVER_TRUE:
            return False
        if name in (
            *REMOVED_ARGUMENTS,
            "gpus",
            "tpu_cores",
            "sync_batchnorm",
            "benchmark",
            "deterministic",
            "distributed_backend",
        ):
            argument = list_arguments(state.release.name).get(name)
            return state.given.get(name, argument and argument.default)
        advice = " It was a step of the old implementation, and has no counterpart." if name in OLD_STEPS else ""
        raise AttributeError(f"'Trainer' object has no attribute {name!r}.{advice}", name=name, obj=self)

    @property
    def global_step(self) -> int:
        return self.fit_loop.epoch_loop.global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.fit_loop.global_step = step

    @property
    def current_epoch(self) -> int:
        return self.fit_loop.epoch_progress.current.completed

    @current_epoch.setter
    def current_epoch(self, epoch: int) -> None:
        self.fit_loop.current_epoch = epoch

    @property
    def max_epochs(self) -> int | None:
        return self.fit_loop.max_epochs

    @max_epochs.setter
    def max_epochs(self, count: int | None) -> None:
        self.fit_loop.max_epochs = count

    @property
    def max_steps(self) -> Any:
        count = self.fit_loop.max_steps
        return (
            None
            if count == -1 and get_state(self).release.has_none_for_no_max_steps and not _is_read_by_lightning()
            else count
        )

    @max_steps.setter
    def max_steps(self, count: int | None) -> None:
        self.fit_loop.max_steps = count

    @property
    def precision(self) -> Any:
        state, name = get_state(self), self.strategy.precision_plugin.precision
        # A program that has passed today's spelling compares with that.
        if _is_read_by_lightning() or "-" in str(state.given.get("precision")) or name not in OLD_PRECISIONS.values():
            return name
        width = name.partition("-")[0]
        return int(width) if width.isdecimal() and state.release.has_numeric_precision else width

    @property
    def logger(self) -> Any:
        if len(self.loggers) > 1 and get_state(self).release.combines_loggers and not _is_read_by_lightning():
            return LoggerCollection(self.loggers)
        return super().logger

    @logger.setter
    def logger(self, logger: Any) -> None:
        if isinstance(logger, LoggerCollection):
            logger = logger.loggers
        self.loggers = list(logger) if isinstance(logger, (list, tuple)) else [logger] if logger else []

    @property
    def train_dataloader(self) -> Any:
        loaders = super().train_dataloader
        is_wrapped = loaders is not None and get_state(self).release.wraps_training_loader
        return view_training_loaders(loaders) if is_wrapped and not _is_read_by_lightning() else loaders

    @property
    def val_dataloaders(self) -> Any:
        return super().val_dataloaders if _is_read_by_lightning() else list_loaders(super().val_dataloaders)

    @property
    def test_dataloaders(self) -> Any:
        return super().test_dataloaders if _is_read_by_lightning() else list_loaders(super().test_dataloaders)

    @property
    def predict_dataloaders(self) -> Any:
        return super().predict_dataloaders if _is_read_by_lightning() else list_loaders(super().predict_dataloaders)

    def reset_train_dataloader(self, model: object = None) -> None:
        loop = self.fit_loop
        loop._combined_loader = None
        loop.setup_data()

    def reset_val_dataloader(self, model: object = None) -> None:
        loop = self.validate_loop if self.state.fn == "validate" else self.fit_loop.epoch_loop.val_loop
        loop._combined_loader = None
        loop.setup_data()

    def reset_test_dataloader(self, model: object = None) -> None:
        self.test_loop.setup_data()

    def reset_train_val_dataloaders(self, model: object = None) -> None:
        self.fit_loop.setup_data()
        self.fit_loop.epoch_loop.val_loop.setup_data()

    def get_model(self) -> object:
        return self.lightning_module

    @property
    def lr_schedulers(self) -> list[Kwargs]:
        return [
            vars(config) | {"opt_idx": find_optimizer_index(self, config.scheduler)}
            for config in self.lr_scheduler_configs
        ]

    @property
    def optimizer_frequencies(self) -> list[int]:
        return get_state(self).frequencies

    @property
    def progress_bar_dict(self) -> Kwargs:
        return {**self.lightning_module.get_progress_bar_dict(), **self.progress_bar_metrics}  # type: ignore[operator]

    @property
    def weights_save_path(self) -> str:
        return str(get_state(self).removed.get("weights_save_path", self.default_root_dir))

    @property
    def tuner(self) -> object:
        return get_state(self).package["tuner:Tuner"](self)

    @property
    def on_gpu(self) -> bool:
        return self.strategy.root_device.type == "cuda"

    @property
    def use_tpu(self) -> bool:
        return type(self.accelerator).__name__ == "XLAAccelerator"

    on_tpu = use_tpu

    @property
    def num_gpus(self) -> int:
        return self.num_devices if self.on_gpu else 0

    @property
    def root_gpu(self) -> int | None:
        return self.strategy.root_device.index if self.on_gpu else None

    @property
    def data_parallel_device_ids(self) -> list[int] | None:
        return self.device_ids if self.on_gpu else None

    @property
    def use_ddp(self) -> bool:
        return has_base_named(type(self.strategy), "lightning", "DDPStrategy")

    @property
    def use_single_gpu(self) -> bool:
        return self.on_gpu and not self.use_ddp

    @property
    def use_amp(self) -> bool:
        return "mixed" in self.precision_plugin.precision

    @property
    def disable_validation(self) -> bool:
        return not self.enable_validation

    @property
    def slurm_job_id(self) -> int | None:
        job: int | None = get_state(self).package["plugins.environments:SLURMEnvironment"].job_id()
        return job
