"""The epochs of `fit`, and the order of what happens when one ends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

from lightning.fabric.utilities.data import sized_len

from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.hooks.calling import call_callbacks, call_model, call_removed, defines
from fabric_compat.trainer.hooks.signatures import has_parameter
from fabric_compat.trainer.loops.epoch import TrainingEpochLoop
from fabric_compat.trainer.loops.evaluation import carry_means
from fabric_compat.trainer.loops.fetching import replace_loader_helpers, set_sampler_epoch
from fabric_compat.trainer.outputs import log_returned, shape_epoch_outputs
from fabric_compat.trainer.state import RunningLoss, get_state, replace_helpers


class FitLoop(trainer_bases.FitLoop):
    epoch_loop: TrainingEpochLoop
    _has_trained = _has_ended_training = False

    @property
    def current_epoch(self) -> int:
        return self.epoch_progress.current.completed

    @current_epoch.setter
    def current_epoch(self, epoch: int) -> None:
        for count in (self.epoch_progress.current, self.epoch_progress.total):
            count.ready = count.started = count.processed = count.completed = epoch  # type: ignore[attr-defined]

    @property
    def global_step(self) -> int:
        return self.epoch_loop.global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.epoch_loop.global_step = step

    @property
    def max_steps(self) -> int:
        return self.epoch_loop.max_steps

    @max_steps.setter
    def max_steps(self, count: int | None) -> None:
        self.epoch_loop.max_steps = -1 if count is None else count

    @property
    def running_loss(self) -> RunningLoss:
        return get_state(self.trainer).running_loss

    @property
    def done(self) -> bool:
        release = get_state(self.trainer).release
        if release.always_starts_training and not self._has_trained:
            with replace_helpers(self.trainer, should_stop=False):
                return super().done
        if release.forgets_early_request_to_stop and not self._can_stop_early:
            self.trainer.should_stop = False
        return super().done

    @property
    def skip(self) -> bool:
        return self._combined_loader is None if get_state(self.trainer).release.always_starts_training else super().skip

    def run(self) -> None:
        self._has_trained = False
        super().run()

    def setup_data(self) -> None:
        with replace_loader_helpers(self.trainer, "loops.fit_loop"):
            super().setup_data()
        loaders, interval = self._combined_loader, self.trainer.val_check_interval
        # Lightning 2 takes a limit for the length of a stream, which may end before it.
        if (
            loaders is not None
            and isinstance(interval, float)
            and interval == 1
            and None in map(sized_len, loaders.flattened)
        ):
            self.trainer.val_check_batch = float("inf")

    def reset(self) -> None:
        """Begin an interrupted epoch again with its hooks. Lightning 2 would continue in the middle of it."""
        if self.restarting:
            self.epoch_progress.reset_on_restart()

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Do nothing, because `fit` has put them into training mode."""

    def on_run_start(self) -> None:
        if self.trainer.enable_validation and get_state(self.trainer).release.requests_validation_loader_at_start:
            self.trainer.validating = True
            self.epoch_loop.val_loop.setup_data()
            self.trainer.training = True
        super().on_run_start()

    def on_advance_start(self) -> None:
        trainer, state, model = self.trainer, get_state(self.trainer), self.trainer.lightning_module
        schedule: Mapping[int, int] = state.removed.get("accumulate_grad_batches", {})
        if schedule:
            trainer.accumulate_grad_batches = schedule.get(
                max((epoch for epoch in schedule if epoch <= trainer.current_epoch), default=-1), 1
            )
        wants_outputs = defines(model, "training_epoch_end") or (
            state.release.passes_outputs_to_epoch_hook
            and defines(model, "on_train_epoch_end")
            and has_parameter(model.on_train_epoch_end, "outputs")
        )
        state.epoch_outputs = [] if wants_outputs else None
        with replace_helpers(state.package["loops.fit_loop"], _set_sampler_epoch=partial(set_sampler_epoch, trainer)):
            super().on_advance_start()

    def on_advance_end(self) -> None:
        release, loop, logs = get_state(self.trainer).release, self.epoch_loop, self.trainer._logger_connector
        self._has_trained = True
        last_step = {
            name: value for name, value in logs._callback_metrics.items() if f"{name}_step" in logs._callback_metrics
        }
        logs.epoch_end_reached()
        self._call_epoch_end_hooks()
        logs.on_epoch_end()
        if not release.steps_schedulers_after_validation and (
            loop._num_ready_batches_reached() or release.steps_plateau_in_short_epoch
        ):
            loop.update_lr_schedulers("epoch", not (self.restarting and release.steps_schedulers_twice_on_resume))
        with (
            loop.keep_step(0 if release.counts_last_step_late else -1),
            carry_means(self.trainer, release.carries_training_means),
        ):
            logs.update_train_epoch_metrics()
        if release.monitors_last_step_value:
            logs._callback_metrics.update(last_step)
        if release.validates_after_epoch_hooks:
            self._validate_after_epoch()
        elif release.checks_on_validation_end:
            self._save_without_validation()
        loop._batches_that_stepped += loop.owes_step
        loop.owes_step = False
        is_at_max_steps = 0 <= self.max_steps <= self.global_step
        if release.steps_schedulers_after_validation and not (release.validates_after_epoch_hooks or is_at_max_steps):
            loop.step_schedulers("epoch")
        self.epoch_progress.increment_completed()

    def _call_epoch_end_hooks(self) -> None:
        trainer, state = self.trainer, get_state(self.trainer)
        if not state.release.reduces_outputs_last:
            self._reduce_outputs()
        self.epoch_progress.increment_processed()
        if state.release.saves_before_epoch_hooks:
            self._save_without_validation()
        if state.release.calls_general_end_hooks_first:
            call_removed(trainer, "on_epoch_end")
        call_callbacks(trainer, "on_train_epoch_end")
        call_model(trainer, "on_train_epoch_end")
        if not state.release.calls_general_end_hooks_first:
            call_removed(trainer, "on_epoch_end")
        if state.release.reduces_outputs_last:
            self._reduce_outputs()
        state.epoch_outputs = None

    def _reduce_outputs(self) -> None:
        state = get_state(self.trainer)
        if state.epoch_outputs:
            result = call_model(self.trainer, "training_epoch_end", shape_epoch_outputs(state))
            if state.release.logs_returned_dictionaries:
                log_returned(self.trainer.lightning_module, result, "training_epoch_end")

    def _validate_after_epoch(self) -> None:
        """End an epoch of 1.2 or 1.3, whose schedulers stepped inside its validation if it had one."""
        trainer, state, loop = self.trainer, get_state(self.trainer), self.epoch_loop
        assert self._data_fetcher is not None
        has_validation = trainer.enable_validation and not loop.val_loop.skip
        is_at_end = loop._num_ready_batches_reached() or trainer.should_stop
        has_validated = vars(loop.val_loop).get("has_evaluated")
        # Until it had requested the validation loaders, 1.2 also ended the epoch like one without validation.
        ends_twice = state.release.steps_schedulers_twice_before_reloading and has_validation and not has_validated
        if ends_twice and vars(trainer)["reload_dataloaders_every_n_epochs"] and not trainer.num_sanity_val_steps:
            loop.step_schedulers("epoch")
            self._check(trainer.checkpoint_callbacks)
        if has_validation and is_at_end and loop.is_validation_due(self._data_fetcher):
            trainer.validating = True
            with replace_helpers(loop.val_loop, before_end=partial(loop.step_schedulers, "epoch")):
                loop.val_loop.run()
            trainer.training = True
            return
        is_skipped = (state.release.skips_schedulers_without_validation and has_validation and not has_validated) or (
            state.release.skips_paired_schedulers_without_validation and state.has_paired_schedulers
        )
        if not is_skipped:
            loop.step_schedulers("epoch")
        if not has_validation:
            self._check(trainer.checkpoint_callbacks)
            if state.release.stops_early_without_validation:
                self._check(trainer.early_stopping_callbacks)

    def _save_without_validation(self) -> None:
        if not defines(self.trainer.lightning_module, "validation_step"):
            self._check(self.trainer.checkpoint_callbacks)

    def _check(self, callbacks: Iterable[object]) -> None:
        """Let callbacks that act when a validation ends do so without one."""
        for callback in callbacks:
            callback.on_validation_end(self.trainer, self.trainer.lightning_module)  # type: ignore[attr-defined]

    def on_run_end(self) -> None:
        release = get_state(self.trainer).release
        if release.stays_in_last_epoch and self._has_trained:
            self.current_epoch -= 1
        if release.ends_training_once and self._has_ended_training:
            return
        self._has_ended_training = True
        if release.checks_on_validation_end and self._has_trained:
            with self.epoch_loop.keep_step(-1):
                self._check(self.trainer.checkpoint_callbacks)
        super().on_run_end()
