"""Take over the functions through which Lightning calls every hook. A Trainer that is not ours passes through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from fabric_compat.config.trainer_names import name_flag
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.hooks import callback_states
from fabric_compat.trainer.hooks.calling import call_callbacks, call_datamodule, call_model, call_removed, defines
from fabric_compat.trainer.hooks.gradients import prepare_step
from fabric_compat.trainer.hooks.signatures import Hook, find_optimizer_index
from fabric_compat.trainer.optimizers import find_active_optimizers, take_frequencies
from fabric_compat.trainer.outputs import keep_output
from fabric_compat.trainer.state import find_state, get_state
from fabric_compat.utils import patches

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# The removed hooks in which `self.log` worked, and the hook whose rules it followed there.
_LOGS_LIKE = {
    **{f"{stage}_step_end": f"{stage}_step" for stage in ("training", "validation", "test")},
    **dict.fromkeys(("training_epoch_end", "validation_epoch_end", "test_epoch_end"), "on_train_epoch_end"),
    **dict.fromkeys(("on_epoch_start", "on_epoch_end"), "on_train_epoch_end"),
    **dict.fromkeys(("on_batch_start", "on_batch_end", "log_grad_norm"), "on_train_batch_end"),
}


@cache
def take_over_hooks(package: TrainerPackage) -> None:
    replacements: Mapping[str, Hook] = {
        "_call_lightning_module_hook": _dispatch_to_model,
        "_call_lightning_datamodule_hook": _dispatch_to_datamodule,
        "_call_callback_hooks": _dispatch_to_callbacks,
        "_call_callbacks_on_save_checkpoint": callback_states.save_callbacks,
        "_call_callbacks_on_load_checkpoint": callback_states.call_load_hooks,
        "_call_callbacks_load_state_dict": callback_states.load_states,
    }
    call = package["trainer.call"]
    for name, replacement in replacements.items():
        patches.TRAINER_HOOKS.set_attribute(call, name, _for_old_trainers(getattr(call, name), replacement))
    with_step_end = partial(_dispatch_to_strategy, call._call_strategy_hook)
    patches.TRAINER_HOOKS.set_attribute(
        call, "_call_strategy_hook", _for_old_trainers(call._call_strategy_hook, with_step_end)
    )
    rules = package["trainer.connectors.logger_connector.fx_validator:_FxValidator.functions"]
    for name, like in _LOGS_LIKE.items():
        patches.TRAINER_HOOKS.set_item(rules, name, rules[like])


def _for_old_trainers(today: Hook, replacement: Hook) -> Hook:
    def call(trainer: object, *args: object, **kwargs: object) -> object:
        return (today if find_state(trainer) is None else replacement)(trainer, *args, **kwargs)

    return call


def _dispatch_to_callbacks(
    trainer: Trainer, name: str, *args: object, monitoring_callbacks: bool | None = None, **kwargs: object
) -> None:
    release = get_state(trainer).release
    if name == "on_before_optimizer_step":
        prepare_step(trainer, args[0])
        return
    if name == "on_after_backward" and release.reports_only_last_backward:
        return
    if release.calls_general_hooks:
        if name == "on_train_batch_start":
            call_callbacks(trainer, "on_batch_start")
        elif name == "on_train_batch_end" and release.calls_general_end_hooks_first:
            call_callbacks(trainer, "on_batch_end")
        elif name == "on_train_epoch_start":
            call_removed(trainer, "on_epoch_start")
    call_callbacks(trainer, name, *args, **kwargs)


def _dispatch_to_model(
    trainer: Trainer, name: str, *args: object, pl_module: object = None, **kwargs: object
) -> object:
    if name in _MODEL_HOOKS:
        return _MODEL_HOOKS[name](trainer, name, *args, **kwargs)
    return call_model(trainer, name, *args, **kwargs)


def _dispatch_to_datamodule(trainer: Trainer, name: str, *args: object, **kwargs: object) -> object:
    datamodule = vars(trainer)["datamodule"]
    if name in ("prepare_data", "setup", "teardown") and get_state(trainer).release.runs_data_hooks_once:
        stage = getattr(kwargs.get("stage"), "value", None)
        if getattr(datamodule, name_flag(name, stage), False):
            return None
    return call_datamodule(trainer, name, *args, **kwargs)


def _dispatch_to_strategy(today: Hook, trainer: Trainer, name: str, *args: object, **kwargs: object) -> object:
    output = today(trainer, name, *args, **kwargs)
    if name not in ("training_step", "validation_step", "test_step"):
        return output
    state = get_state(trainer)
    # `getattr` on a module is slow for a name that it lacks.
    if state.release.calls_step_end_hooks and defines(trainer.lightning_module, f"{name}_end"):
        result = call_model(trainer, f"{name}_end", output)
        output = output if result is None else result
    if name != "training_step" and output is not None and state.evaluation_outputs is not None:
        state.evaluation_outputs[trainer._results.dataloader_idx or 0].append(keep_output(state, output))  # type: ignore[union-attr]
    return output


def _skip(trainer: Trainer, name: str, *args: object, **kwargs: object) -> None:
    """Leave the hook to `prepare_step`."""


def _call_if_defined(trainer: Trainer, name: str) -> None:
    if defines(trainer.lightning_module, name):
        call_model(trainer, name)


def _start_batch(trainer: Trainer, name: str, *args: object) -> None:
    # Lightning 2 would step the schedulers before it leaves the epoch.
    if call_model(trainer, name, *args) == -1:
        loop = trainer.fit_loop.epoch_loop
        loop.batch_progress.increment_processed()
        loop.batch_progress.total.ready -= get_state(trainer).release.counts_frequency_over_the_run
        vars(loop)["owes_step"] = get_state(trainer).release.counts_skipped_batch and not loop._should_accumulate()
        raise StopIteration


def _end_batch(trainer: Trainer, name: str, *args: object) -> None:
    state = get_state(trainer)
    call_model(trainer, name, *args)
    if state.release.calls_general_hooks and not state.release.calls_general_end_hooks_first:
        call_callbacks(trainer, "on_batch_end")
    if state.epoch_outputs is not None:
        state.epoch_outputs.append([keep_output(state, output) for output in state.batch_outputs])
    state.batch_outputs = []


def _set_up(trainer: Trainer, name: str, **kwargs: object) -> None:
    call_model(trainer, name, **kwargs)
    call_removed(trainer, "on_configure_sharded_model")


def _report_backward(trainer: Trainer, name: str) -> None:
    if not get_state(trainer).release.reports_only_last_backward:
        call_model(trainer, name)


def _configure_optimizers(trainer: Trainer, name: str) -> object:
    return take_frequencies(get_state(trainer), call_model(trainer, name))


def _step_scheduler(trainer: Trainer, name: str, scheduler: object, metric: object) -> None:
    state = get_state(trainer)
    if state.frequencies and state.release.steps_active_schedulers_only:
        loop = trainer.fit_loop.epoch_loop
        is_between_batches = trainer._logger_connector._first_loop_iter is None
        is_next = state.release.steps_next_turns_plateau and metric is not None and is_between_batches
        active = find_active_optimizers(trainer, loop.total_batch_idx + is_next)
        if find_optimizer_index(trainer, scheduler) not in active:
            return
    call_model(trainer, name, scheduler, metric)


_MODEL_HOOKS: Mapping[str, Callable[..., object]] = {
    "on_train_batch_start": _start_batch,
    "on_train_batch_end": _end_batch,
    "on_after_backward": _report_backward,
    "on_before_optimizer_step": _skip,
    "configure_gradient_clipping": _skip,
    "configure_optimizers": _configure_optimizers,
    "setup": _set_up,
    "lr_scheduler_step": _step_scheduler,
    # The base class's would set the gradients to `None`.
    "on_validation_model_zero_grad": _call_if_defined,
}
