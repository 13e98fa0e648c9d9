"""Provide removed names, methods and modules to the code that may read them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from fabric_compat.bridges.callers import find_importer, may_read
from fabric_compat.bridges.reporting import report_use
from fabric_compat.bridges.switch import are_bridges_on
from fabric_compat.bridges.table import Bridge, list_bridges_of
from fabric_compat.utils import patches


@cache
def _build_value(bridge: Bridge) -> Any:
    return bridge.function()


def extend_getattr(module: ModuleType) -> None:
    """Give the module a `__getattr__` that also finds its removed names.

    The names stay out of the module's dictionary, where every library would see them.
    """
    cls: object = type(module)
    today = getattr(cls, "__getattr__", None)
    if today is None:
        if not isinstance(own := vars(module).get("__getattr__"), _ModuleGetattr):
            patches.BRIDGES.set_item(vars(module), "__getattr__", _build_getattr(module, own))
    elif not isinstance(today, property):
        # A lazy module, as in transformers, has the method on its class, and may be replaced by a new instance.
        lookup = property(cache(lambda instance: _build_getattr(instance, MethodType(today, instance))))
        patches.BRIDGES.set_attribute(cls, "__getattr__", lookup)


class _ModuleGetattr(partial[object]):
    """The `__getattr__` of a module that has bridges."""


def _build_getattr(module: ModuleType, today: Callable[[str], object] | None) -> _ModuleGetattr:
    """Return a function that looks a name up among the bridges, and then asks the module's own `__getattr__`.

    Python itself takes the second step, from `__getattribute__` to `__getattr__`. A frame of ours in between would make
    the library attribute its warnings to us, and its filters would miss them.
    """
    is_removed = cache(lambda name: today is None or not _provides(today, name))
    # An empty module of the same name raises Python's usual error, with its suggestions and its traceback.
    empty = ModuleType(module.__name__)
    vars(empty)["__dir__"] = partial(dir, module)

    class Lookup:
        def __getattribute__(self, name: str) -> object:
            bridge = _find_name(module.__name__, name)
            if not (bridge and are_bridges_on() and may_read(sys._getframe(1), name) and is_removed(name)):
                raise AttributeError(name)
            report_use(bridge, sys._getframe(1))
            return import_module(bridge.module) if bridge.kind == "module" else _build_value(bridge)

        __getattr__ = staticmethod(today or partial(getattr, empty))

    return _ModuleGetattr(getattr, Lookup())


def _find_name(module: str, name: str) -> Bridge | None:
    path = f"{module}.{name}"
    for bridge in reversed(list_bridges_of(module)):
        if bridge.path == path and bridge.kind in ("name", "module"):
            return bridge
    return None


def _provides(module_getattr: Callable[[str], object], name: str) -> bool:
    """Return whether the installed version of the library still has a name, which it makes on demand."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns before it refuses some of its old names.
        try:
            module_getattr(name)
        except (AttributeError, ImportError):
            return False
    return True


def add_removed_member(cls: type, name: str, bridge: Bridge) -> None:
    """Give a class a removed method or property, unless the installed version of its library still has it."""
    if any(name in vars(base) for base in cls.__mro__):
        return
    patches.BRIDGES.set_attribute(cls, name, _RemovedMember(bridge, name))
    if bridge.module.startswith("transformers.") and "__getattr__" in vars(cls):
        _hide_removed_members(cls)


class _RemovedMember:
    """A removed method or property. For code that may not read it, the class seems not to have it."""

    def __init__(self, bridge: Bridge, name: str) -> None:
        self.bridge, self.name = bridge, name

    def __get__(self, instance: object, cls: type) -> object:
        if not (are_bridges_on() and may_read(sys._getframe(1), self.name)):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {self.name!r}")
        report_use(self.bridge, sys._getframe(1))
        value = _build_value(self.bridge)
        return value.__get__(instance, cls) if hasattr(type(value), "__get__") else value


def _hide_removed_members(cls: Any) -> None:
    """Keep a tokenizer's `__getattr__`, which searches its classes, from returning a member that was just refused."""
    today = cls.__getattr__

    def __getattr__(self: object, name: str) -> object:
        if isinstance(vars(cls).get(name), _RemovedMember):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return today(self, name)

    if today.__module__ != __name__:
        patches.BRIDGES.set_attribute(cls, "__getattr__", __getattr__)


def find_removed_module(name: str, frame: FrameType) -> ModuleSpec | None:
    """Return the spec of a module that no longer exists, if it has a bridge and the importing code may have it."""
    bridge = next((row for row in list_bridges_of(name) if row.kind == "module" and row.module == name), None)
    importer = find_importer(frame)
    if bridge is None or not are_bridges_on() or not (importer.f_globals is globals() or may_read(importer, name)):
        return None
    return ModuleSpec(name, _RemovedModuleLoader(bridge), is_package=True)  # type: ignore[arg-type]


class _RemovedModuleLoader:
    """Makes a removed module, whose names only the code that may read removed names can find."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        report_use(self.bridge, find_importer(sys._getframe(1)))
        contents = _build_value(self.bridge)
        source = SimpleNamespace(**contents) if isinstance(contents, Mapping) else contents

        def __getattr__(name: str) -> object:
            if name == "__all__":
                return getattr(source, name, None) or [key for key in dir(source) if not key.startswith("_")]
            if name.startswith("__") or not (hasattr(source, name) and may_read(sys._getframe(1), name)):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(source, name)

        vars(module)["__getattr__"] = __getattr__
