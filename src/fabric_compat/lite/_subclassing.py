"""Keep subclasses working that use names which `Lite` did not have in their release."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Concatenate, Generic, ParamSpec, TypeVar, overload

from fabric_compat.legacy.methods import REMOVED_LITE_HOOKS
from fabric_compat.lite._old_privates import unwrap_precision
from fabric_compat.translate.precisions import is_precision
from fabric_compat.translate.strategies import is_strategy

P = ParamSpec("P")
T = TypeVar("T")

# Names that some old release left free. A subclass, or any of its other bases, may own them.
LATER_NAMES = (
    *("accelerator", "all_reduce", "call", "clip_gradients", "init_module", "init_tensor", "launch", "load_raw"),
    *("log", "log_dict", "logger", "loggers", "no_backward_sync", "rank_zero_first", "setup_module"),
    *("setup_optimizers", "sharded_model", "strategy", "setup_metrics", "gather_for_metrics"),
    *("data_rank", "data_world_size", "setup_pretrained"),
    *("_accelerator_connector", "_connector", "_precision", "_precision_plugin"),
)


class overridable_property(Generic[T]):
    """A property that can be assigned to. The assigned value hides the property from then on."""

    def __init__(self, getter: Callable[..., T]) -> None:
        self.getter = getter
        self.__doc__ = getter.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> overridable_property[T]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> object:
        return self if instance is None else self.getter(instance)


class on_class_or_instance(Generic[P, T]):
    """A method that can also be called on the class. It used to be static, but now needs to know the release."""

    def __init__(self, function: Callable[Concatenate[object, P], T]) -> None:
        self.function = function
        self.__doc__ = function.__doc__

    def __get__(self, instance: object, owner: type) -> Callable[P, T]:
        return MethodType(self.function, owner if instance is None else instance)


def yield_to_later_bases(cls: type, lite: type) -> None:
    """Let later bases keep their names. In `class Trainer(Lite, Logging)`, `Logging.log` won when Lite had no `log`."""
    for name in LATER_NAMES:
        owners = [base for base in cls.__mro__ if name in vars(base)]
        if owners[0] is lite and len(owners) > 1:
            setattr(cls, name, vars(owners[1])[name])


def check_removed_hooks(cls: type) -> None:
    if lost := [name for name in REMOVED_LITE_HOOKS if hasattr(cls, name)]:
        raise TypeError(
            f"{cls.__name__} overrides {', '.join(lost)}, a private step that no longer exists and would never be "
            "called. Override the public method around it (`setup`, `setup_dataloaders`, `to_device` or `run`)."
        )


def check_parts_not_replaced(lite: object) -> None:
    """Raise if the strategy or precision was replaced after construction, which used to work and now has no effect."""
    strategy = vars(lite)["_Lite__held"].strategy
    for name in ("_strategy", "_precision_plugin", "_precision"):
        value = unwrap_precision(vars(lite).get(name))
        in_use = value is strategy or value is strategy.precision
        if not in_use and (is_strategy(value) or is_precision(value)):
            raise TypeError(
                f"{type(lite).__name__}.{name} was replaced after construction, which has no effect. "
                "Pass the object to the constructor, as `strategy=` or `plugins=`."
            )
