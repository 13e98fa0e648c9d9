"""The signature that the old Trainer's constructor shows, to `LightningCLI` and to programs that filter by it."""

from __future__ import annotations

import inspect
from inspect import Parameter
from pydoc import locate
from typing import Any, Optional, Union

from fabric_compat.config.releases import Release
from fabric_compat.config.trainer_arguments import ARGUMENTS, list_arguments

_KINDS: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": Union[int, float, str],  # noqa: UP007
    "number": Union[int, float],  # noqa: UP007
    "devices": Union[int, list[int], str],  # noqa: UP007
    "int or str": Union[int, str],  # noqa: UP007
    "bool": bool,
    "bool or int": Union[bool, int],  # noqa: UP007
    "bool or str": Union[bool, str],  # noqa: UP007
}
# A `class_path` that names a removed class, or has removed arguments, fits none of today's types. It then stays a
# dictionary, which `instantiate_classes` builds.
_TAKE_OBJECTS = ("logger", "callbacks", "strategy", "plugins", "profiler")


def build_signature(stock: type, release: Release) -> inspect.Signature:
    """Return today's arguments and every old one, with the release's defaults."""
    today = inspect.signature(inspect.getattr_static(stock, "__init__")).parameters
    types = {name: [parameter.annotation] for name, parameter in today.items()}
    defaults = {name: parameter.default for name, parameter in today.items()}
    for argument in ARGUMENTS:
        types.setdefault(argument.name, []).extend([_KINDS[argument.kind]] if argument.kind else [])
        defaults[argument.name] = argument.default if argument.name not in today else defaults[argument.name]
    defaults |= {name: argument.default for name, argument in list_arguments(release.name).items()}
    types["precision"] = [int, str]
    types["accumulate_grad_batches"].append(dict[int, int])
    for name in _TAKE_OBJECTS:
        types[name] += [dict, list]
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name], annotation=Optional[Union[tuple(members)]])  # noqa: UP007, UP045
        for name, members in types.items()
        if name != "self"
    ]
    return inspect.Signature([today["self"], *keywords])


def instantiate_classes(name: str, value: object) -> object:
    """Return an argument with each `class_path` of a configuration file replaced by its object."""
    if name not in _TAKE_OBJECTS:
        return value
    if isinstance(value, list):
        return [instantiate_classes(name, item) for item in value]
    if not (isinstance(value, dict) and "class_path" in value):
        return value
    cls = locate(value["class_path"])
    if not callable(cls):
        raise ValueError(f"The Trainer's {name} has class_path {value['class_path']!r}, which cannot be imported.")
    return cls(**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {}))
