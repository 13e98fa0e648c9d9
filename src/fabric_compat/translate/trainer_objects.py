"""Describe the objects that today's Trainer accepts as they are, so that the translation can read and keep them."""

from __future__ import annotations

from dataclasses import dataclass

from fabric_compat.legacy.accelerators import ACCELERATOR_PARTS
from fabric_compat.translate.registry import list_overridden, read_argument
from fabric_compat.translate.spec import STRATEGY_ATTRIBUTES, ObjectSpec, Package
from fabric_compat.utils.classes import class_key

# Where a Trainer's strategy keeps its arguments.
TRAINER_ATTRIBUTES = STRATEGY_ATTRIBUTES | {"precision": "_precision_plugin"}
_PACKAGES: dict[str, Package] = {"Strategy": "strategies", "Precision": "plugins", "Accelerator": "accelerators"}


@dataclass(frozen=True)
class TrainerObject(ObjectSpec):
    """A strategy, precision plugin or accelerator whose class is, or derives from, one of today's Trainer."""

    def is_a(self, *names: str) -> bool:
        return any(base.__name__ in names for base in list_trainer_bases(self.source))


def list_trainer_bases(value: object) -> list[type]:
    return [base for base in type(value).__mro__ if class_key(base).startswith("lightning.pytorch.")]


def keep_if_current(value: object) -> object:
    """Return a `TrainerObject` for an object of today's Trainer, and any other value unchanged.

    Raises:
        TypeError: If the object's class overrides a method that only 1.x called.
    """
    bases = list_trainer_bases(value)
    package = next((_PACKAGES[base.__name__] for base in bases if base.__name__ in _PACKAGES), None)
    if package is None or (package == "accelerators" and any(read_argument(value, key) for key in ACCELERATOR_PARTS)):
        return value
    if lost := [name for name in list_overridden(value, bases[0]) if not hasattr(bases[0], name)]:
        raise TypeError(
            f"{type(value).__name__} overrides {', '.join(lost)}, which today's {bases[0].__name__} never calls. "
            "Move that code into a method that the class has today, or into a callback."
        )
    held = vars(value) if package == "strategies" else {}
    arguments = {name: keep_if_current(held[key]) for name, key in TRAINER_ATTRIBUTES.items() if key in held}
    return TrainerObject(package, type(value).__name__, arguments, source=value)
