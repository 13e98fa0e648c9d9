"""Test classes by name, and make subclasses at run time."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

# What `__reduce_ex__` returns: a function, its arguments and, optionally, the state.
Reduction = tuple[object, ...]


def class_key(cls: type) -> str:
    """Return the dotted name of a class, spelled alike for both copies of Lightning that can be installed."""
    module = cls.__module__.replace("pytorch_lightning", "lightning.pytorch", 1)
    return f"{module.replace('lightning_fabric', 'lightning.fabric', 1)}.{cls.__qualname__}"


def is_fabric_class(cls: type) -> bool:
    """Return whether either copy of Fabric defines this very class."""
    return cls.__module__.startswith(("lightning.fabric.", "lightning_fabric."))


def list_fabric_bases(value: object) -> frozenset[str]:
    """Return the names of the classes, from either copy of Fabric, of which `value` is an instance."""
    return frozenset(cls.__name__ for cls in type(value).__mro__ if is_fabric_class(cls))


def has_base_named(cls: type, package: str, name: str) -> bool:
    """Return whether `cls` is or inherits from a class called `name`, whose module path contains `package`.

    Unlike `issubclass`, this works for a package that is not installed, or is installed in two copies.
    """
    return any(base.__name__ == name and package in base.__module__ for base in cls.__mro__)


def is_instance_if_imported(value: object, module: str, name: str) -> bool:
    """Return whether `value` is an instance of `module.name`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    """Return whether `value` is a `DTensor`, without the slow import of `torch.distributed.tensor`."""
    return is_instance_if_imported(value, "torch.distributed.tensor", "DTensor")


def make_subclass(
    name: str,
    bases: tuple[type, ...],
    *,
    module: str,
    reduce: Callable[[object], Reduction] | None,
    members: Mapping[str, object] | None = None,
) -> type:
    """Make a class at run time. Callers cache the result, so that equal requests share one class.

    Args:
        name: The `__name__` of the class.
        bases: Its base classes, which also decide its metaclass.
        module: Its `__module__`, usually the caller's `__name__`.
        reduce: How an instance is pickled and copied, since pickle cannot find the class by name. The function gets
            the instance and returns what `__reduce_ex__` would, for example through `reduce_as`. `None` leaves
            pickling to the bases.
        members: Other entries of the class body, such as methods, `__slots__` or `__qualname__`.
    """
    body = {"__module__": module, **(members or {})}
    if reduce is not None:
        body["__reduce_ex__"] = lambda self, protocol: reduce(self)
    return type(name, bases, body)


def reduce_as(cls: type, state: object) -> Reduction:
    """Return the result of a `__reduce_ex__` whose pickles and copies are plain instances of `cls` with `state`."""
    return copyreg._reconstructor, (cls, object, None), state  # type: ignore[attr-defined]


def view_as_class(value: object, cls: type) -> Any:
    """Return an instance of `cls` that shares the `__dict__` of `value`."""
    view: object = object.__new__(cls)
    view.__dict__ = value.__dict__
    return view


@cache
def combine_classes(*bases: type) -> type:
    """Return a subclass of all `bases`, named after the first. Its instances keep their class when pickled."""

    def reduce(instance: object) -> Reduction:
        return (_blank, tuple(map(_describe, bases)), *object.__reduce_ex__(instance, 2)[2:])

    return make_subclass(bases[0].__name__, bases, module=__name__, reduce=reduce)


@cache
def put_mixin_first(mixin: type, cls: type) -> type:
    """Return a subclass of `cls` with `mixin` before it. Its instances are pickled and copied as plain ones."""
    if issubclass(cls, mixin):
        return cls
    return make_subclass(
        cls.__name__, (mixin, cls), module=mixin.__module__, reduce=lambda self: reduce_as(cls, vars(self))
    )


def is_combined(cls: type) -> bool:
    """Return whether `combine_classes` has made this very class."""
    return cls.__module__ == __name__


def _describe(cls: type) -> object:
    """Return the class, or the tuple of its bases if it is a combined class, which pickle cannot find by name."""
    return tuple(map(_describe, cls.__bases__)) if is_combined(cls) else cls


def _restore_class(description: type | tuple[Any, ...]) -> type:
    return combine_classes(*map(_restore_class, description)) if isinstance(description, tuple) else description


def _blank(*bases: object) -> object:
    """Return an empty instance of a combined class. Users' pickles name this function."""
    return object.__new__(_restore_class(bases))
