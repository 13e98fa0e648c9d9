"""Making objects from `lightning_fabric` acceptable to `lightning.fabric`.

The two packages hold the same code and are installed together, but neither accepts the other's instances.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any


def adopt(value: Any) -> Any:
    """Return `value`, or a twin that shares its state and that `lightning.fabric` takes for one of its own."""
    own: type = type(value)
    return value if _twin_class(own) is own else with_class(value, _twin_class(own))


def with_class(value: object, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    twin.__dict__ = value.__dict__
    return twin


@cache
def _twin_class(cls: Any) -> Any:
    stock: Any = next((base for base in cls.__mro__ if base.__module__.startswith("lightning_fabric.")), None)
    if stock is None:
        return cls
    module = import_module(stock.__module__.replace("lightning_fabric", "lightning.fabric", 1))
    twin: type = vars(module)[stock.__name__]
    if twin in cls.__mro__:
        return cls
    return twin if cls is stock else joined(cls, twin)


@cache
def joined(*bases: type) -> type:
    """A subclass of all `bases`, whose instances can be pickled although no module holds it."""

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        return (_blank, tuple(map(_describe, bases)), *object.__reduce_ex__(self, 2)[2:])

    metaclass: Any = type(bases[0])
    cls: type = metaclass(bases[0].__name__, bases, {"__reduce_ex__": reduce, "__module__": __name__})
    return cls


def _describe(cls: type) -> Any:
    """Return the class, or the tuple of its bases if `joined` made it, because pickle cannot find that by name."""
    return tuple(map(_describe, cls.__bases__)) if cls.__module__ == __name__ else cls


def _rebuild(description: Any) -> Any:
    return joined(*map(_rebuild, description)) if isinstance(description, tuple) else description


def _blank(*bases: Any) -> object:
    return object.__new__(_rebuild(bases))
