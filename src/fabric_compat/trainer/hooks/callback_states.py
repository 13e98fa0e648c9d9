"""Store and restore the state of callbacks, which until 1.7 `on_save_checkpoint` returned."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING

from fabric_compat.trainer.hooks.calling import list_callbacks
from fabric_compat.trainer.hooks.signatures import Form, call_fitting
from fabric_compat.trainer.state import get_state
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer


def save_callbacks(trainer: Trainer, checkpoint: StateDict) -> None:
    release, states = get_state(trainer).release, checkpoint["callbacks"]
    for callback in list_callbacks(trainer):
        forms: list[Form] = [((checkpoint,), {}), ((), {})]
        state = call_fitting(callback.on_save_checkpoint, "save", forms, (trainer, trainer.lightning_module))
        if state and release.stores_returned_callback_state:
            states[callback.state_key] = state
        # The key names the monitor, which these releases choose only while they train.
        if release.monitors_val_loss and callback.state_key in states:
            states[type(callback).__qualname__] = states.pop(callback.state_key)


def call_load_hooks(trainer: Trainer, checkpoint: StateDict) -> None:
    leading = (trainer, trainer.lightning_module)
    for callback in list_callbacks(trainer):
        if not get_state(trainer).release.stores_returned_callback_state:
            callback.on_load_checkpoint(*leading, checkpoint)
        elif state := _copy_state(callback, checkpoint):
            call_fitting(callback.on_load_checkpoint, "load", [((*leading, state), {}), ((state,), {})])


def load_states(trainer: Trainer, checkpoint: StateDict) -> None:
    for callback in list_callbacks(trainer):
        if state := _copy_state(callback, checkpoint):
            callback.load_state_dict(state)


def _copy_state(callback: Callback, checkpoint: StateDict) -> StateDict:
    states = checkpoint.get("callbacks") or {}
    return deepcopy(states.get(callback.state_key) or states.get(type(callback).__qualname__) or {})
