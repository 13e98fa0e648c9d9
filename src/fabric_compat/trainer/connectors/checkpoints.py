"""Write and read the Trainer's checkpoints.

A file has Lightning 2's layout and version, so plain Lightning 2 resumes from it too. Until 1.5 a run resumed at the
start of the epoch after its checkpoint's. That is stored, and read from old files, as loops that stand there.
"""

from __future__ import annotations

import os
from typing import Any

from packaging.version import Version

from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals import trainer_bases
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.hooks.calling import call_datamodule, call_model
from fabric_compat.trainer.hooks.signatures import accepts
from fabric_compat.trainer.state import get_state
from fabric_compat.utils.types import StateDict

_VERSION = "pytorch-lightning_version"


def prepare_for_migration(package: TrainerPackage, checkpoint: StateDict) -> StateDict:
    """Change in place what Lightning's own migration of an old checkpoint would lose or stumble over."""
    if not {_VERSION, "epoch", "global_step"} <= checkpoint.keys():  # Published weights are often cut down.
        checkpoint[_VERSION] = package[":__version__"]
    if states := checkpoint.get("callbacks"):  # Until 1.4 the keys were classes.
        checkpoint["callbacks"] = {getattr(key, "__qualname__", key): state for key, state in states.items()}
    if Version(checkpoint[_VERSION]) < Version("1.6.0.dev0"):
        checkpoint.pop("loops", None)
    fit = checkpoint.get("loops", {}).get("fit_loop", {})
    if validation := fit.pop("epoch_loop.val_loop.epoch_loop.batch_progress", None):
        fit["epoch_loop.val_loop.batch_progress"] = validation
    return checkpoint


def _place_at_epoch_start(loops: StateDict, epoch: int, step: int) -> None:
    """Change the stored state of the loops to that before the first batch of `epoch`."""
    fit = loops["fit_loop"]
    counts = ("ready", "started", "processed", "completed")
    fit["epoch_progress"] = {scope: dict.fromkeys(counts, epoch) for scope in ("total", "current")}
    fit["epoch_loop.batch_progress"] = {scope: dict.fromkeys(counts, 0) for scope in ("total", "current")} | {
        "is_last_batch": False
    }
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"] = step
    fit["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"] = step
    fit.pop("epoch_loop.val_loop.batch_progress", None)


class CheckpointConnector(trainer_bases.CheckpointConnector):
    def dump_checkpoint(self, weights_only: bool | None = None, *, keeps_place: bool = False) -> StateDict:
        trainer, release = self.trainer, get_state(self.trainer).release
        if keeps_place or not release.resumes_at_next_epoch:
            checkpoint = super().dump_checkpoint(weights_only)
        else:
            loop = trainer.fit_loop
            step, epoch = (
                trainer.global_step + 1,
                trainer.current_epoch + (not 0 <= loop.max_steps <= trainer.global_step),
            )
            checkpoint = super().dump_checkpoint(weights_only)
            checkpoint.update(epoch=epoch, global_step=step)
            if "loops" in checkpoint:
                _place_at_epoch_start(checkpoint["loops"], epoch, step)
        call_datamodule(trainer, "on_save_checkpoint", checkpoint)
        return checkpoint

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path = checkpoint_path
        if not checkpoint_path:
            return
        package, strategy = get_state(self.trainer).package, self.trainer.strategy
        is_older_io = not accepts(strategy.checkpoint_io.load_checkpoint, checkpoint_path, weights_only=None)
        if is_older_io:
            checkpoint = strategy.checkpoint_io.load_checkpoint(checkpoint_path)
        else:
            checkpoint = strategy.load_checkpoint(checkpoint_path, weights_only=weights_only)
        has_loops = "loops" in prepare_for_migration(package, checkpoint)
        checkpoint = package["trainer.connectors.checkpoint_connector"]._pl_migrate_checkpoint(checkpoint)
        if "loops" in checkpoint and not has_loops:
            _place_at_epoch_start(checkpoint["loops"], checkpoint["epoch"], checkpoint["global_step"])
        self._loaded_checkpoint = checkpoint

    def restore_model(self) -> None:
        super().restore_model()
        if self._loaded_checkpoint and is_requeue_file(self._ckpt_path):
            call_model(self.trainer, "on_hpc_load", self._loaded_checkpoint)

    def restore_datamodule(self) -> None:
        if self._loaded_checkpoint:
            call_datamodule(self.trainer, "on_load_checkpoint", self._loaded_checkpoint)
        super().restore_datamodule()

    def restore_callbacks(self) -> None:
        if self.trainer.state.fn == "fit":
            super().restore_callbacks()

    def restore_loops(self) -> None:
        if not self._loaded_checkpoint:
            return
        if self.trainer.state.fn != "fit":
            self._restore_counters()
            return
        super().restore_loops()
        loop, release = self.trainer.fit_loop, get_state(self.trainer).release
        if (
            loop.epoch_loop.batch_progress.total.ready == 0
            and loop.epoch_progress.current.ready == loop.epoch_progress.current.completed
        ):
            for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                part._restarting = False
        elif (
            loop.epoch_progress.current.processed < loop.epoch_progress.current.started and release.stored_logged_values  # type: ignore[attr-defined]
        ):
            warn(
                Note("FC326", "resuming inside an epoch", "that epoch's logged means cover only its remaining batches")
            )

    def _restore_counters(self) -> None:
        release, loop, stored = get_state(self.trainer).release, self.trainer.fit_loop, self._loaded_checkpoint
        if not (release.restores_counters_for_testing and {"epoch", "global_step"} <= stored.keys()):
            return
        logged_steps = (
            stored["global_step"] if release.counts_batches_as_steps else loop.epoch_loop._batches_that_stepped
        )
        loop.epoch_progress.current.completed = stored["epoch"]
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = stored["global_step"]
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = stored["global_step"]
        loop.epoch_loop._batches_that_stepped = logged_steps


def is_requeue_file(path: object) -> bool:
    """Return whether the file is one that Lightning writes before Slurm requeues the job."""
    return os.path.basename(str(path)).startswith("hpc_ckpt_")


def is_tuner_file(path: object) -> bool:
    """Return whether the file is one with which `Tuner` puts the Trainer back where it was."""
    return os.path.basename(str(path)).startswith((".lr_find_", ".scale_batch_size_"))
