"""Validation, tests and predictions: the epoch-end hooks, and the mode that they leave the model in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.hooks.calling import call_model, call_removed, defines
from fabric_compat.trainer.hooks.signatures import accepts
from fabric_compat.trainer.loops.fetching import replace_loader_helpers
from fabric_compat.trainer.outputs import log_returned
from fabric_compat.trainer.state import get_state, replace_helpers


def carry_means(trainer: trainer_bases.Trainer, carries: bool) -> AbstractContextManager[None]:
    """Keep the block from resetting logged tensors, if `carries`. They are then reset only by a first batch's log."""
    logs, results = trainer._logger_connector, trainer._results

    def reset_metric_objects() -> None:
        assert results is not None
        results.reset(metrics=True)

    return replace_helpers(logs, reset_results=reset_metric_objects) if carries else nullcontext()


class EvaluationLoop(trainer_bases.EvaluationLoop):
    # Called before `on_validation_end`, if set.
    before_end: Callable[[], None] | None = None
    # Whether the loop has ever run, apart from the sanity check. Lightning's own counts restart with each reload.
    has_evaluated = False

    @property
    def _stage_name(self) -> str:
        return "test" if self.trainer.testing else "validation"

    @property
    def _should_reload_val_dl(self) -> bool:
        interval: int = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if interval and get_state(self.trainer).release.reloads_for_each_validation:
            return self.trainer.current_epoch % interval == 0
        return super()._should_reload_val_dl

    def setup_data(self) -> None:
        with replace_loader_helpers(self.trainer, "loops.evaluation_loop"):
            super().setup_data()

    def reset(self) -> None:
        # A run that resumes at a finished validation calls its hooks again, but reads no batch.
        is_finished = self.restarting and self.batch_progress.current.completed > 0
        with replace_loader_helpers(self.trainer, "loops.evaluation_loop"):
            super().reset()
        assert self._data_fetcher is not None
        self._data_fetcher.done = self._data_fetcher.done or is_finished
        wants_outputs = not is_finished and defines(self.trainer.lightning_module, f"{self._stage_name}_epoch_end")
        count = self.num_dataloaders if self._is_sequential else 1
        get_state(self.trainer).evaluation_outputs = [[] for _ in range(count)] if wants_outputs else None

    def _verify_dataloader_idx_requirement(self) -> None:
        """Do nothing. The index is passed by position, under any name, to the hooks that take it."""

    def _on_evaluation_model_eval(self) -> None:
        super()._on_evaluation_model_eval()
        if get_state(self.trainer).release.zeroes_gradients_before_validation:
            self.trainer.lightning_module.zero_grad()

    def _on_evaluation_model_train(self) -> None:
        if not get_state(self.trainer).release.restores_mode_before_validation_end:
            call_model(self.trainer, f"on_{self._stage_name}_model_train")

    def _on_evaluation_epoch_start(self, *args: object, **kwargs: object) -> None:
        if get_state(self.trainer).release.calls_epoch_hooks_in_evaluation:
            call_removed(self.trainer, "on_epoch_start")
        super()._on_evaluation_epoch_start(*args, **kwargs)

    def _on_evaluation_epoch_end(self) -> None:
        trainer, state, hook = self.trainer, get_state(self.trainer), f"{self._stage_name}_epoch_end"
        outputs, state.evaluation_outputs = state.evaluation_outputs, None
        if outputs is not None:
            result = call_model(trainer, hook, outputs[0] if len(outputs) == 1 else outputs)
            if state.release.logs_returned_dictionaries:
                log_returned(trainer.lightning_module, result, hook)
        super()._on_evaluation_epoch_end()
        if state.release.calls_epoch_hooks_in_evaluation:
            call_removed(trainer, "on_epoch_end")

    def _on_evaluation_end(self, *args: object, **kwargs: object) -> None:
        if self.before_end is not None:
            self.before_end()
        if get_state(self.trainer).release.restores_mode_before_validation_end:
            call_model(self.trainer, f"on_{self._stage_name}_model_train")
        carries = get_state(self.trainer).release.carries_validation_means and self.trainer.state.fn == "fit"
        with carry_means(self.trainer, carries and self.num_dataloaders > 1 and not self.trainer.sanity_checking):
            super()._on_evaluation_end(*args, **kwargs)

    def on_run_end(self) -> Any:
        results = super().on_run_end()
        self.has_evaluated = self.has_evaluated or not self.trainer.sanity_checking
        if not get_state(self.trainer).release.returns_callback_metrics or self.trainer.state.fn == "fit":
            return results
        metrics = self.trainer.callback_metrics
        shared = {name: value for name, value in metrics.items() if "/dataloader_idx_" not in name}
        return [
            shared | {name: value for name, value in metrics.items() if name.endswith(f"/dataloader_idx_{index}")} | own
            for index, own in enumerate(results)
        ]


class PredictionLoop(trainer_bases.PredictionLoop):
    def _verify_dataloader_idx_requirement(self) -> None:
        """Do nothing. The index is passed by position, under any name, to the hooks that take it."""

    def _build_step_args_from_hook_kwargs(self, hook_kwargs: Any, step_hook_name: str) -> tuple[object, ...]:
        args = super()._build_step_args_from_hook_kwargs(hook_kwargs, step_hook_name)
        return args if accepts(self.trainer.lightning_module.predict_step, *args) else (*args, 0)

    def _on_predict_model_train(self) -> None:
        """Leave the model in evaluation mode."""
