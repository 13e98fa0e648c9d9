"""Describe the public interface as data. Run as a script, it prints the snapshot of the code that it imports.

A release's snapshot is `samples/release-N/interface.json`. It is written once, from that release, and never edited.
"""

import contextlib
import dataclasses
import inspect
import json
from importlib import import_module

import click

PACKAGES = ("", ".checkpoint", ".distribution", ".legacy", ".metrics", ".translate", ".weights")
PROTOCOLS = ("__call__", "__iter__", "__len__", "__getitem__", "__setitem__", "__delitem__", "__contains__")


def describe_default(value):
    is_literal = value is None or isinstance(value, (bool, int, float, str, tuple))
    return repr(value) if is_literal else "..."


def describe_parameters(function):
    """Return `[name, kind, default]` for each parameter. The default of a required parameter is `None`."""
    return [
        [
            name,
            parameter.kind.name,
            None if parameter.default is parameter.empty else describe_default(parameter.default),
        ]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("fabric_compat")


def describe_class(path, cls):
    """Describe the constructor, and the members that our own classes define."""
    constructor = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    described = {path: describe_parameters(constructor)[1:] if inspect.isfunction(constructor) else None}
    if dataclasses.is_dataclass(cls):
        described |= {f"{path}.{field.name}": None for field in dataclasses.fields(cls) if field.name[0] != "_"}
    for name in {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}:
        if not name.startswith("_") or name in PROTOCOLS:
            member = getattr(cls, name)
            described[f"{path}.{name}"] = describe_parameters(member) if callable(member) else None
    return described


def find_result_classes():
    """Return the classes that no package exports, but whose instances public functions return."""
    from torch.nn import Linear

    from fabric_compat.distribution import DataParallel
    from fabric_compat.legacy import DDPPlugin
    from fabric_compat.translate import translate

    translation = translate("cpu", DDPPlugin(find_unused_parameters=True), 2, release="1.5")
    with contextlib.redirect_stdout(None):
        dry_run = DataParallel().dry_run(Linear(1, 1))
    return {
        "translate()": type(translation),
        "translate().arguments": type(translation.arguments),
        "translate().notes[0]": type(translation.notes[0]),
        "dry_run()": type(dry_run),
    }


def describe_names():
    """Map each public name to its parameters, or to `None` if it is not called."""
    described = {}
    for package in PACKAGES:
        module = import_module(f"fabric_compat{package}")
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            described |= describe_class(path, value) if inspect.isclass(value) else {path: describe_parameters(value)}
    for path, cls in find_result_classes().items():
        described |= describe_class(path, cls) | {path: None}
    return described


def describe_commands():
    """Map each option, and each argument by its position, to how it is given."""
    main = import_module("fabric_compat.cli").main
    described = {}
    for name, command in {"fabric-compat": main, **main.commands}.items():
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        for parameter in command.params:
            is_argument = parameter in arguments
            labels = [f"<{arguments.index(parameter)}>"] if is_argument else parameter.opts + parameter.secondary_opts
            usage = {
                "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
                "multiple": parameter.multiple,
                "required": parameter.required,
                "choices": list(getattr(parameter.type, "choices", ())),
            }
            described |= {f"{name} {label}": usage for label in labels}
    return described


if __name__ == "__main__":
    entries = sorted({**describe_names(), **describe_commands()}.items())
    print("{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries) + "\n}")
