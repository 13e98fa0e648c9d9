"""The batches of one training epoch: counting steps, schedulers, and when to validate."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.loops.fetching import LazyFetcher
from fabric_compat.trainer.state import get_state, replace_helpers


class TrainingEpochLoop(trainer_bases.TrainingEpochLoop):
    # Whether the epoch's last batch has run, and its step is yet to be counted.
    owes_step = False
    _has_ended = False

    @property
    def global_step(self) -> int:
        if get_state(self.trainer).release.counts_batches_as_steps:
            return self._batches_that_stepped
        return super().global_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self._batches_that_stepped = step
        self.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        self.manual_optimization.optim_step_progress.total.completed = step

    @property
    def done(self) -> bool:
        release = get_state(self.trainer).release
        if release.counts_last_step_late:  # These releases decided only after each batch.
            return self._has_ended
        return (self.trainer.should_stop and release.stops_epoch_before_minimum) or super().done

    def _should_accumulate(self) -> bool:
        if get_state(self.trainer).release.drops_last_accumulation_of_stream:
            is_last = self.batch_progress.current.ready == self.trainer.num_training_batches
            return super()._should_accumulate() or not (is_last or self._accumulated_batches_reached())
        return super()._should_accumulate()

    @property
    def _is_validation_done(self) -> bool:
        return not self.restarting or self.val_loop.skip or self.val_loop.batch_progress.current.completed > 0

    def run(self, data_fetcher: trainer_bases.DataFetcher) -> None:
        super().run(data_fetcher)
        self._restarting = False  # Also if a resumed epoch had nothing left to do.

    def reset(self) -> None:
        self._has_ended = False
        with self.keep_step():  # Lightning 2 counts the batch after which a checkpoint was saved.
            super().reset()

    @contextmanager
    def keep_step(self, offset: int = 0) -> Iterator[None]:
        """Shift the count of batches that stepped inside the block, and put it back afterwards."""
        count = self._batches_that_stepped
        self._batches_that_stepped += offset
        try:
            yield
        finally:
            self._batches_that_stepped = count

    def on_run_start(self, data_fetcher: trainer_bases.DataFetcher) -> None:
        iter(data_fetcher)
        if isinstance(data_fetcher, LazyFetcher):
            data_fetcher.start()
        data_fetcher.fetched += self.batch_progress.current.ready
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch

    def advance(self, data_fetcher: trainer_bases.DataFetcher) -> None:
        # A run that resumes at a validation goes straight to it.
        if not (self.restarting and self._should_check_val_fx(data_fetcher)):
            super().advance(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing. No old release agreed on signals in every step."""

    def on_advance_end(self, data_fetcher: trainer_bases.DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        release, stops = (
            get_state(self.trainer).release,
            self.trainer.should_stop or 0 <= self.max_steps <= self.global_step,
        )
        if release.counts_last_step_late and (stops or self._num_ready_batches_reached()):
            self._has_ended, self.owes_step = True, not self._should_accumulate()
            ends_stream = not stops and self.batch_progress.current.ready != self.trainer.num_training_batches
            if not (ends_stream and release.counts_last_step_of_stream_twice):
                self._batches_that_stepped -= self.owes_step
            if stops and release.counts_skipped_batch:  # These releases left the loop before they counted the batch.
                self.batch_progress.total.ready -= 1

    def _should_check_val_fx(self, data_fetcher: trainer_bases.DataFetcher) -> bool:
        if get_state(self.trainer).release.validates_after_epoch_hooks:
            return not self._num_ready_batches_reached() and self._is_at_validation_batch(data_fetcher)
        return self.is_validation_due(data_fetcher)

    def is_validation_due(self, data_fetcher: trainer_bases.DataFetcher) -> bool:
        is_cut_stream = self.trainer.val_check_batch == float("inf") and not self.batch_progress.is_last_batch
        if (
            is_cut_stream
            and get_state(self.trainer).release.skips_validation_of_cut_stream
            and not self.trainer.should_stop
        ):
            return False
        if self.trainer.should_stop and get_state(self.trainer).release.validates_on_early_request_to_stop:
            return self._should_check_val_epoch()
        return super()._should_check_val_fx(data_fetcher)

    def _is_at_validation_batch(self, data_fetcher: trainer_bases.DataFetcher) -> bool:
        with replace_helpers(self.trainer, should_stop=False) if self.trainer.should_stop else nullcontext():
            return super()._should_check_val_fx(data_fetcher)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if not get_state(self.trainer).release.steps_schedulers_after_validation:
            super().update_lr_schedulers(interval, update_plateau_schedulers)
        elif update_plateau_schedulers and not self._should_accumulate():  # The call that follows validation.
            self.step_schedulers(interval)

    def step_schedulers(self, interval: str) -> None:
        """Step the schedulers of an interval, with and without a monitor."""
        model = self.trainer.lightning_module
        steps_manual = (
            not model.automatic_optimization and get_state(self.trainer).release.steps_schedulers_of_manual_optimization
        )
        with replace_helpers(model, _automatic_optimization=True) if steps_manual else nullcontext():
            for has_monitor in (False, True):
                self._update_learning_rates(interval, has_monitor)
