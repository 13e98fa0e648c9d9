"""Add a removed hook to a base class, or let a hook that is left accept the arguments that it has lost."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable

from fabric_compat.utils import patches

Method = Callable[..., object]
# The hooks of modules and callbacks that have lost their last arguments.
SHORTENED_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_predict_epoch_end"),
    "on_before_optimizer_step",
)


class _OnlyThroughSuper:
    """A hook that does nothing, and exists only for a subclass that overrides it and calls `super()`.

    Lightning 2's own Trainer refuses a model that has certain hooks, so no other object may seem to have them.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Method:
        if instance is not None and inspect.getattr_static(type(instance), self.name) is self:
            raise AttributeError(self.name)
        return _do_nothing


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def add_removed_hooks(cls: type, names: Iterable[str]) -> None:
    for name in names:
        patches.TRAINER_CLASSES.set_attribute(cls, name, _OnlyThroughSuper(name))


def add_members(cls: type, **members: object) -> None:
    for name, member in members.items():
        patches.TRAINER_CLASSES.set_attribute(cls, name, member)


def wrap_methods(cls: object, **functions: Method) -> None:
    """Route each method to its function, which gets today's method first."""
    for name, function in functions.items():
        patches.TRAINER_CLASSES.wrap(cls, name, function)


def ignore_lost_arguments(cls: type, names: Iterable[str]) -> None:
    """Let those of the hooks that `cls` defines drop the trailing arguments, such as `dataloader_idx`, of 1.x."""
    for name in names:
        if name in vars(cls):
            parameters = inspect.signature(vars(cls)[name]).parameters
            if all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values()):
                patches.TRAINER_CLASSES.wrap(cls, name, _keep_only(list(parameters)))


def _keep_only(parameters: list[str]) -> Method:
    def call(today: Method, *args: object, **kwargs: object) -> object:
        return today(*args[: len(parameters)], **{name: value for name, value in kwargs.items() if name in parameters})

    return call


def mark_empty_hooks(cls: type, names: Iterable[str]) -> None:
    """Let the Trainer skip these hooks of a base class unless they are overridden."""
    for name in names:
        patches.TRAINER_CLASSES.set_attribute(vars(cls)[name], "is_empty_hook", True)
