"""Choose the arguments of a hook. The release's own form comes first, and today's is taken if only that one fits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import torch

from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.outputs import shape_batch_outputs, shape_epoch_hook_outputs
from fabric_compat.trainer.state import get_state, replace_helpers
from fabric_compat.utils.types import Args, Kwargs

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Form = tuple[Args, Kwargs]
Hook = Callable[..., object]

# The index of the form that fits, by the hook's function and name and by the size of the first form.
_CHOICES: dict[tuple[object, str, int, int], int] = {}


def call_fitting(hook: Hook, name: str, forms: list[Form], leading: Args = ()) -> object:
    """Call `hook` with the first form that its signature accepts. If none does, the first form raises the error."""
    index = 0
    if len(forms) > 1:
        key = (getattr(hook, "__func__", type(hook)), name, len(forms[0][0]), len(forms[0][1]))
        if key in _CHOICES:
            index = _CHOICES[key]
        else:
            index = next((place for place, form in enumerate(forms) if accepts(hook, *leading, *form[0], **form[1])), 0)
            if inspect.ismethod(hook):
                _CHOICES[key] = index
    args, kwargs = forms[index]
    return hook(*leading, *args, **kwargs)


def accepts(hook: Hook, /, *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(hook).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def has_parameter(hook: Hook, name: str) -> bool:
    """Return whether the hook has a parameter of this name, or takes any number of positional arguments."""
    parameters = inspect.signature(hook).parameters
    return name in parameters or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())


@contextmanager
def remember_signatures(package: TrainerPackage) -> Iterator[None]:
    """Let Lightning read the signature of `training_step` once, instead of in every step and every `log`."""
    read = cache(package["utilities.signature_utils:is_param_in_hook_signature"])
    with (
        replace_helpers(package["core.module"], is_param_in_hook_signature=read),
        replace_helpers(package["loops.training_epoch_loop"], is_param_in_hook_signature=read),
    ):
        yield


def _train_batch_start(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    forms: list[Form] = [((*args, 0), kwargs), (args, kwargs)]
    return forms if get_state(trainer).release.passes_train_loader_index else forms[::-1]


def _train_batch_end(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    return _train_batch_start(trainer, (shape_batch_outputs(get_state(trainer)), *args[1:]), kwargs)


def _with_loader_index(count: int) -> Callable[[Trainer, Args, Kwargs], list[Form]]:
    """Return the forms of a hook that has `count` arguments and then the index, which one loader no longer gets."""
    return lambda trainer, args, kwargs: [((*args, 0)[: count + 1], kwargs), (args[:count], kwargs)]


def _train_epoch_end(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    state = get_state(trainer)
    forms: list[Form] = [((shape_epoch_hook_outputs(state),), {}), ((), {})]
    return forms if state.release.passes_outputs_to_epoch_hook else forms[::-1]


def _with_optimizer_index(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    return [((*args, get_state(trainer).optimizer_idx), kwargs), (args, kwargs)]


def _before_optimizer_step(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    # In manual optimization the program chooses the optimizer.
    index = next((index for index, optimizer in enumerate(trainer.optimizers) if optimizer is args[0]), 0)
    return [((*args, index), kwargs), (args, kwargs)]


def _optimizer_step(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    epoch, batch_idx, optimizer, closure = args
    old = (epoch, batch_idx, optimizer, get_state(trainer).optimizer_idx, closure)
    flags = {
        "on_tpu": trainer.strategy.root_device.type == "xla",
        "using_lbfgs": isinstance(optimizer, torch.optim.LBFGS),
    }
    all_flags = {**flags, "using_native_amp": "mixed" in trainer.precision_plugin.precision}
    names = ("epoch", "batch_idx", "optimizer", "optimizer_idx", "optimizer_closure")
    return [(old, all_flags), (old, flags), ((), dict(zip(names, old, strict=True)) | all_flags), (old, {}), (args, {})]


def _lr_scheduler_step(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    scheduler, metric = args
    return [((scheduler, find_optimizer_index(trainer, scheduler), metric), {}), (args, {})]


def find_optimizer_index(trainer: Trainer, scheduler: object) -> int:
    own = getattr(scheduler, "optimizer", None)
    return next((index for index, optimizer in enumerate(trainer.optimizers) if optimizer is own), 0)


def _with_stage(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    stage = getattr(kwargs["stage"], "value", kwargs["stage"])
    return [((), kwargs), ((stage,), {})]


def _without_last(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    return [(args, kwargs), (args[:-1], kwargs)]


def _predict_epoch_end(trainer: Trainer, args: Args, kwargs: Kwargs) -> list[Form]:
    return [((trainer.predict_loop._predictions,), {}), ((), {})]


_FORMS: Mapping[str, Callable[[Trainer, Args, Kwargs], list[Form]]] = {
    "on_train_batch_start": _train_batch_start,
    "on_train_batch_end": _train_batch_end,
    **{f"on_{stage}_batch_start": _with_loader_index(2) for stage in ("validation", "test", "predict")},
    **{f"on_{stage}_batch_end": _with_loader_index(3) for stage in ("validation", "test", "predict")},
    "on_train_epoch_end": _train_epoch_end,
    "on_predict_epoch_end": _predict_epoch_end,
    "on_before_optimizer_step": _before_optimizer_step,
    "optimizer_step": _optimizer_step,
    "lr_scheduler_step": _lr_scheduler_step,
    **dict.fromkeys(("optimizer_zero_grad", "configure_gradient_clipping", "toggle_optimizer"), _with_optimizer_index),
    **dict.fromkeys(("setup", "teardown"), _with_stage),
    "transfer_batch_to_device": _without_last,
}


def list_forms(trainer: Trainer, name: str, args: Args, kwargs: Kwargs) -> list[Form]:
    """Return the forms in which a hook may be called, given the arguments that today's Trainer passes."""
    return _FORMS[name](trainer, args, kwargs) if name in _FORMS else [(args, kwargs)]
