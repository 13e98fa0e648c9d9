"""Call one hook of the model, of the data module or of the callbacks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fabric_compat.config.trainer_names import list_releases_calling
from fabric_compat.internals.trainer import DISTRIBUTIONS
from fabric_compat.trainer.hooks.signatures import Form, call_fitting, list_forms
from fabric_compat.trainer.state import get_state
from fabric_compat.utils.overriding import is_overridden
from fabric_compat.utils.types import Args

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer

_STOCK_MODULES = tuple(f"{package}." for package in DISTRIBUTIONS)


def defines(owner: object, name: str) -> bool:
    """Return whether the program has given the object this hook."""
    return (name in vars(owner) or is_overridden(type(owner), name)) and callable(getattr(owner, name, None))


def call_model(trainer: Trainer, name: str, /, *args: object, **kwargs: object) -> Any:
    """Call the model's hook, if it has one."""
    model = trainer.lightning_module
    if _does_nothing(hook := getattr(model, name, None)):
        return None
    attributes = vars(model)  # Assigning to a module's attribute is slow.
    previous, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
    label = f"[LightningModule]{type(model).__name__}"
    result = _profile(trainer, label, hook, name, list_forms(trainer, name, args, kwargs))
    attributes["_current_fx_name"] = previous
    return result


def _does_nothing(hook: object) -> bool:
    """Return whether a hook is missing, or is one of the base class's empty ones, as most hooks are."""
    return hook is None or getattr(hook, "is_empty_hook", False)


def call_datamodule(trainer: Trainer, name: str, /, *args: object, **kwargs: object) -> object:
    """Call the data module's hook, if it has one."""
    datamodule = vars(trainer)["datamodule"]
    if (hook := getattr(datamodule, name, None)) is None:
        return None
    label = f"[LightningDataModule]{type(datamodule).__name__}"
    return _profile(trainer, label, hook, name, list_forms(trainer, name, args, kwargs))


def call_callbacks(trainer: Trainer, name: str, /, *args: object, **kwargs: object) -> None:
    """Call the hook of each callback that has one."""
    model, forms = trainer.lightning_module, None
    for callback in list_callbacks(trainer):
        if _does_nothing(hook := getattr(callback, name, None)):
            continue
        forms = forms or list_forms(trainer, name, args, kwargs)
        # Lightning's own callbacks cannot read the outputs in their old shapes.
        is_stock = name == "on_train_batch_end" and str(getattr(hook, "__module__", "")).startswith(_STOCK_MODULES)
        previous, model._current_fx_name = model._current_fx_name, name
        label = f"[Callback]{type(callback).__qualname__}"
        _profile(trainer, label, hook, name, [(args, kwargs)] if is_stock else forms, (trainer, model))
        model._current_fx_name = previous


def list_callbacks(trainer: Trainer) -> Iterable[Callback]:
    callbacks: Iterable[Callback] = vars(trainer)["callbacks"]
    return callbacks


def call_removed(trainer: Trainer, name: str) -> None:
    """Call a removed hook of the callbacks and then of the model, if the release did."""
    if get_state(trainer).release.name in list_releases_calling(name):
        call_callbacks(trainer, name)
        call_model(trainer, name)


def _profile(trainer: Trainer, owner: str, hook: Any, name: str, forms: list[Form], leading: Args = ()) -> object:
    profiler = vars(trainer)["profiler"]
    if type(profiler).__name__ == "PassThroughProfiler":
        return call_fitting(hook, name, forms, leading)
    with profiler.profile(f"{owner}.{name}"):
        return call_fitting(hook, name, forms, leading)
