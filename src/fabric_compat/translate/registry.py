"""The registries, which hold one translator for each old class and find it along an object's MRO."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fabric_compat.diagnostics.old_error_types import mark_old_type
from fabric_compat.legacy.methods import OLD_METHODS
from fabric_compat.utils.classes import class_key

Translator = Callable[..., object]
T = TypeVar("T", bound=Translator)


@dataclass(frozen=True)
class Registry:
    """Translators by class. Trainer classes are keyed by their dotted name, so that listing them imports nothing."""

    kind: str
    translators: dict[type | str, Translator] = field(default_factory=dict)
    fabric_classes: dict[type | str, str | None] = field(default_factory=dict)

    def register(self, *classes: type | str, to: str | None = None) -> Callable[[T], T]:
        """Register a translator for `classes`. `to` names the Fabric class that it returns, for `migrate` to write."""

        def decorate(translator: T) -> T:
            self.translators.update(dict.fromkeys(classes, translator))
            self.fabric_classes.update(dict.fromkeys(classes, to))
            return translator

        return decorate

    def find_fabric_class(self, cls: type) -> str | None:
        """Return the name of the Fabric class that `cls` is translated to, if its translator was given one."""
        return next((self.fabric_classes[base] for base in cls.__mro__ if base in self.translators), None)

    def find(self, old: object) -> Translator | None:
        """Return the nearest translator, unless `old` behaves differently from the class it was written for."""
        for cls in type(old).__mro__:
            if translator := self.translators.get(cls) or self.translators.get(class_key(cls)):
                if names := list_overridden(old, cls):
                    error = TypeError(
                        f"{type(old).__name__} overrides {', '.join(names)} of {cls.__name__}, which a translation "
                        f"would lose. Subclass Fabric's own {self.kind} class instead, or add a translation with "
                        f"`@fabric_compat.translate.register_{self.kind}({type(old).__name__})`."
                    )
                    raise mark_old_type(error, "NotImplementedError") if self.kind == "strategy" else error
                return translator
        return None


def list_overridden(old: object, base: type) -> Sequence[str]:
    """Return the methods and properties of `base`, past or present, that `old` or its classes replace."""
    in_classes = [name for cls in type(old).__mro__ if cls not in base.__mro__ for name in vars(cls)]
    on_object = [name for name, value in getattr(old, "__dict__", {}).items() if callable(value)]
    return sorted({name for name in (*in_classes, *on_object) if _is_behaviour(base, name)})


def _is_behaviour(base: type, name: str) -> bool:
    """Return whether replacing the member changes behaviour. Replacing a constant only presets it."""
    if name.startswith(("__", "register_")):
        return False
    if not hasattr(base, name):
        return name in OLD_METHODS
    member = getattr(base, name)
    return inspect.isroutine(member) or isinstance(member, property)


STRATEGY_REGISTRY = Registry("strategy")
PRECISION_REGISTRY = Registry("precision")


def read_argument(old: object, name: str) -> Any:
    """Return the constructor argument that `old` was given. Its properties would invent a default for a missing one."""
    held = vars(old)
    return held[name] if name in held else held.get(f"_{name}")
