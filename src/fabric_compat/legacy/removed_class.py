"""The base of the removed classes, which only store their arguments for the translation to read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import ClassVar

from fabric_compat.utils.suggest import suggest_choice

# Releases put different parameters at the same position, so the type of a value tells which signature was meant.
_FITS: Mapping[str, Callable[[object], bool]] = {
    "accelerator": lambda value: not isinstance(value, (int, str, list, tuple)) and not _is_io(value),
    "checkpoint_io": lambda value: _is_io(value),
    "config": lambda value: isinstance(value, (Mapping, str, os.PathLike)),
    "ddp_comm_state": lambda value: not isinstance(value, str),
    "ddp_comm_hook": callable,
    "ddp_comm_wrapper": callable,
    "debug": lambda value: isinstance(value, bool),
    "num_nodes": lambda value: isinstance(value, int),
    "parallel_devices": lambda value: isinstance(value, (list, tuple)),
    "precision_plugin": lambda value: not isinstance(value, bool),
    "process_group_backend": lambda value: isinstance(value, str),
    "start_method": lambda value: isinstance(value, str),
    "sync_batchnorm": lambda value: isinstance(value, bool),
    "timeout": lambda value: isinstance(value, timedelta),
    "zero_optimization": lambda value: isinstance(value, bool),
}


def _is_io(value: object) -> bool:
    return hasattr(value, "save_checkpoint")


def fits_parameter(name: str, value: object) -> bool:
    if value is None:
        return name != "zero_optimization"
    return name not in _FITS or _FITS[name](value)


class RemovedClassType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Keep `isinstance(self._strategy, DDPPlugin)` true, though the strategy is now a Fabric object."""
        if super().__instancecheck__(instance):
            return True
        successor = vars(cls).get("_successor")
        if successor is None:
            return False
        name, _, start = successor.partition(":")
        spawns = getattr(instance, "_start_method", "popen") != "popen"
        names = [base.__name__ for base in instance.__class__.__mro__ if "fabric" in base.__module__]
        return name in names and (not start or spawns == (start == "spawn"))


class RemovedClass(metaclass=RemovedClassType):
    """A removed class. Each argument becomes an attribute; keywords that it passed on go to `_ddp_kwargs`."""

    # The positional order of each release that had the class, the newest first.
    _signatures: ClassVar[Sequence[Sequence[str]]] = ((),)
    _required: ClassVar[Sequence[str]] = ()
    _renamed: ClassVar[Mapping[str, str]] = {}
    _takes_any_keyword: ClassVar[bool] = False

    def __init__(self, *args: object, **kwargs: object) -> None:
        name = type(self).__name__
        known = {parameter for signature in self._signatures for parameter in signature}
        given = self._bind(args)
        for keyword, value in kwargs.items():
            parameter = self._renamed.get(keyword, keyword)
            if parameter in given:
                raise TypeError(f"{name}() got multiple values for argument {keyword!r}.")
            if parameter not in known and not self._takes_any_keyword:
                advice = suggest_choice(keyword, sorted(known)) if known else "It takes none."
                raise TypeError(f"{name}() has no argument {keyword!r}. {advice}")
            given[parameter] = value
        if missing := [parameter for parameter in self._required if parameter not in given]:
            raise TypeError(f"{name}() needs the argument {missing[0]!r}.")
        vars(self).update({key: value for key, value in given.items() if key in known})
        self._ddp_kwargs = {key: value for key, value in given.items() if key not in known}

    def _bind(self, args: Sequence[object]) -> dict[str, object]:
        for signature in self._signatures:
            if len(args) <= len(signature) and all(map(fits_parameter, signature, args)):
                return dict(zip(signature, args, strict=False))
        raise TypeError(
            f"{type(self).__name__}{tuple(args)!r} fits no release's order of arguments. Pass them by keyword."
        )

    def __getattr__(self, name: str) -> object:
        if any(name in signature for signature in self._signatures):
            return None
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {name!r}: the removed classes only hold their arguments. "
            "The working objects are `self._strategy` and `self._precision_plugin` on your Lite object."
        )
