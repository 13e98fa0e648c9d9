"""A Fabric object described as data, so that one description can be printed and built."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

from fabric_compat.diagnostics.notes import Note
from fabric_compat.utils.classes import class_key, list_fabric_bases

Devices = int | str | list[int]
Package = Literal["strategies", "plugins", "accelerators"]

# Where a Fabric strategy keeps the constructor arguments that the translation reads and may change.
STRATEGY_ATTRIBUTES = {
    "accelerator": "_accelerator",
    "parallel_devices": "_parallel_devices",
    "cluster_environment": "cluster_environment",
    "checkpoint_io": "_checkpoint_io",
    "precision": "_precision",
    "device": "_root_device",
    "process_group_backend": "_process_group_backend",
    "start_method": "_start_method",
}


@dataclass(frozen=True)
class ObjectSpec:
    """`lightning.fabric.<package>.<name>(**arguments)`, or the user's own Fabric object `source` with those parts."""

    package: Package
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    source: object = None

    def is_a(self, *names: str) -> bool:
        """Whether the object will be an instance of one of these Fabric classes."""
        return self.name in names if self.source is None else not list_fabric_bases(self.source).isdisjoint(names)

    def with_arguments(self, **changes: object) -> ObjectSpec:
        return replace(self, arguments={**self.arguments, **changes})

    def imports(self) -> Iterator[tuple[str, str]]:
        if self.source is None:
            yield f"lightning.fabric.{self.package}", self.name
            for value in self.arguments.values():
                yield from value.imports() if isinstance(value, ObjectSpec) else ()

    def __str__(self) -> str:
        if self.source is not None:
            return f"{self.name}(...)"
        given = {name: value for name, value in self.arguments.items() if value is not None}
        return f"{self.name}({format_keywords(**given)})"


def format_keywords(**arguments: object) -> str:
    """Write keyword arguments as source code."""
    return ", ".join(f"{name}={format_source(value)}" for name, value in arguments.items())


def quote_keywords(**arguments: object) -> str:
    return f"`{format_keywords(**arguments)}`"


def format_source(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(format_source, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{format_source(key)}: {format_source(item)}' for key, item in value.items())}}}"
    if isinstance(value, timedelta):
        return f"timedelta(seconds={value.total_seconds():.15g})"
    if value is None or isinstance(value, (int, float, ObjectSpec)):
        return str(value)
    if class_key(type(value)) == "torch.device":
        return f'torch.device("{value}")'
    return str(getattr(value, "__name__", f"{type(value).__name__}(...)"))
