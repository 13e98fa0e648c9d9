"""One training batch. Lightning's own step runs once for each optimizer, so closures and precision stay its own."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.hooks.calling import call_model, defines
from fabric_compat.trainer.hooks.gradients import announce_step, announces_step_first, check_finite
from fabric_compat.trainer.hooks.signatures import Hook, accepts
from fabric_compat.trainer.optimizers import find_active_optimizers
from fabric_compat.trainer.outputs import log_returned
from fabric_compat.trainer.state import get_state
from fabric_compat.utils.tree import map_tensors
from fabric_compat.utils.types import Kwargs

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class AutomaticOptimization(trainer_bases.AutomaticOptimization):
    _returned_loss: Tensor | None = None

    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, object]) -> Kwargs:
        trainer, state = self.trainer, get_state(self.trainer)
        state.batch_outputs = [None] * len(trainer.optimizers)
        if len(trainer.optimizers) == 1:
            state.optimizer_idx, state.batch_outputs[0] = 0, self._run_optimizer(optimizer, batch_idx, kwargs)
            return state.batch_outputs[0] or {}
        counts_run = state.release.counts_frequency_over_the_run
        for index in find_active_optimizers(trainer, trainer.fit_loop.total_batch_idx if counts_run else batch_idx):
            state.optimizer_idx, optimizer = index, trainer.optimizers[index]
            call_model(trainer, "toggle_optimizer", optimizer)
            state.batch_outputs[index] = self._run_optimizer(
                optimizer, batch_idx, OrderedDict(kwargs, optimizer_idx=index)
            )
            if not state.release.toggles_whole_model:
                trainer.lightning_module.untoggle_optimizer(index)  # type: ignore[arg-type]
        return {}

    def _run_optimizer(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, object]) -> Kwargs | None:
        state = get_state(self.trainer)
        output = super().run(optimizer, batch_idx, kwargs)
        loss, self._returned_loss = self._returned_loss, None
        if loss is None:
            return None
        state.running_loss.losses.append(loss)
        if state.release.reports_undivided_loss:
            output["loss"] = loss
        return map_tensors(Tensor.detach, output) if state.release.detaches_outputs and len(output) > 1 else output

    def _training_step(self, kwargs: OrderedDict[str, object]) -> Any:
        """Unlike Lightning 2, allow `None` on several ranks. Ranks that disagree are reported as a deadlock."""
        trainer, state = self.trainer, get_state(self.trainer)
        output = self._call_strategy(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        result = self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)
        state.has_loss = output is not None
        if state.has_loss:
            self._returned_loss = (output["loss"] if isinstance(output, Mapping) else output).detach()
        if state.release.logs_returned_dictionaries:
            log_returned(trainer.lightning_module, output, "training_step")
        return result

    @cached_property
    def _call_strategy(self) -> Callable[..., Any]:
        hook: Hook = get_state(self.trainer).package["trainer.call"]._call_strategy_hook
        return hook

    def __getstate__(self) -> Kwargs:
        return {name: value for name, value in vars(self).items() if name != "_call_strategy"}

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Optimizer) -> Callable[[], None] | None:
        if get_state(self.trainer).release.zeroes_gradients_after_step:
            return None
        return super()._make_zero_grad_fn(batch_idx, optimizer)

    def _make_backward_fn(self, optimizer: Optimizer) -> Callable[[Tensor], None] | None:
        return None if self._skip_backward else partial(self._run_backward, optimizer)

    def _run_backward(self, optimizer: Optimizer, loss: Tensor) -> None:
        trainer, state = self.trainer, get_state(self.trainer)
        self._call_strategy(trainer, "backward", loss, optimizer, *list_backward_arguments(trainer, optimizer))
        if state.removed.get("terminate_on_nan"):
            check_finite(trainer, loss)

    def _optimizer_step(self, batch_idx: int, train_step_and_backward_closure: Callable[[], Tensor | None]) -> None:
        trainer, state, steps = self.trainer, get_state(self.trainer), self.optim_progress.optimizer.step
        optimizer = trainer.strategy._lightning_optimizers[state.optimizer_idx]
        # DeepSpeed is asked to step on every batch, and accumulates by itself.
        counts = not trainer.fit_loop._should_accumulate()
        if counts:
            steps.increment_ready()
        if announces_step_first(trainer):
            announce_step(trainer, optimizer.optimizer)
        call_model(
            trainer, "optimizer_step", trainer.current_epoch, batch_idx, optimizer, train_step_and_backward_closure
        )
        if counts:
            steps.increment_completed()
            if state.release.zeroes_gradients_after_step:
                self._on_before_zero_grad(optimizer.optimizer)
                self._optimizer_zero_grad(batch_idx, optimizer.optimizer)


def list_backward_arguments(trainer: Trainer, optimizer: Optimizer | None) -> tuple[object, ...]:
    """Return the arguments after the loss that the model's own `backward` still expects."""
    model = trainer.lightning_module
    if not defines(model, "backward") or trainer.strategy.handles_gradient_accumulation:
        return ()
    index = get_state(trainer).optimizer_idx if model.automatic_optimization else None
    names_them = not accepts(model.backward, None) or "optimizer" in inspect.signature(model.backward).parameters
    return (optimizer, index) if names_them else ()


class ManualOptimization(trainer_bases.ManualOptimization):
    def run(self, kwargs: OrderedDict[str, object]) -> Kwargs:
        trainer, state = self.trainer, get_state(self.trainer)
        if (
            len(trainer.optimizers) > 1
            and "optimizer_idx" in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            kwargs = OrderedDict(kwargs, optimizer_idx=0)
        output = super().run(kwargs)
        if state.release.logs_returned_dictionaries:
            log_returned(trainer.lightning_module, output, "training_step")
        state.batch_outputs = [
            (map_tensors(Tensor.detach, output) if state.release.detaches_outputs else output) or None
        ]
        return output
