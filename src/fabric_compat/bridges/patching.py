"""Apply the table's bridges to a module that has just been imported."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial, update_wrapper, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from fabric_compat._settings import RELEASE_VARIABLE
from fabric_compat.bridges import table
from fabric_compat.bridges.callers import find_importer, is_program, may_read
from fabric_compat.bridges.reporting import warn_once
from fabric_compat.bridges.table import Bridge, list_bridges_of
from fabric_compat.bridges.versions import never
from fabric_compat.releases import choose_release

# The attribute in which a replaced function lists the bridges that it applies.
_APPLIED = "_fabric_compat_bridges"


def are_bridges_on() -> bool:
    """Return whether the selected release has bridges. A later `install` may select another, so each use asks."""
    return _has_bridges(os.environ.get(RELEASE_VARIABLE))


@cache
def _has_bridges(release: str | None) -> bool:
    return choose_release(release or None).release.has_bridges


def apply_to_imported_modules() -> None:
    """Apply the bridges of the modules that are imported already, now and whenever a user registers another."""
    for name in list(sys.modules):
        apply_bridges(name)
    if _apply_new_bridge not in table.listeners:
        table.listeners.append(_apply_new_bridge)


def _apply_new_bridge(bridge: Bridge) -> None:
    apply_bridges(bridge.module)


def apply_bridges(name: str) -> None:
    """Apply the bridges of an imported module. Those that are applied already are left as they are."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType) or not are_bridges_on():
        return
    for bridge in list_bridges_of(name):
        *classes, attribute = bridge.attribute.split(".")
        owner: Any = module
        for cls in classes:
            owner = getattr(owner, cls, None)
        if owner is None or bridge.when is never:  # The installed version has no such class, or needs no bridge.
            continue
        if bridge.kind not in ("name", "module"):
            _replace_function(owner, attribute, bridge)
        elif owner is module:
            if bridge.path != name:  # Otherwise this is the bridged module itself.
                _extend_getattr(module)
        elif not any(attribute in vars(base) for base in owner.__mro__):
            setattr(owner, attribute, _RemovedMember(bridge, attribute))
            if name.startswith("transformers.") and "__getattr__" in vars(owner):
                _hide_removed_members(owner)


def _report(bridge: Bridge, frame: FrameType) -> None:
    warn_once(bridge.format_code(), bridge.old, bridge.use, frame)


@cache
def _build_value(bridge: Bridge) -> Any:
    return bridge.function()


def _extend_getattr(module: ModuleType) -> None:
    """Give the module a `__getattr__` that also finds its removed names.

    The names stay out of the module's dictionary, where every library would see them.
    """
    cls: Any = type(module)
    today = getattr(cls, "__getattr__", None)
    if today is None:
        if not isinstance(own := vars(module).get("__getattr__"), _ModuleGetattr):
            vars(module)["__getattr__"] = _build_getattr(module, own)
    elif not isinstance(today, property):
        # A lazy module, as in transformers, has the method on its class, and may be replaced by a new instance.
        cls.__getattr__ = property(cache(lambda instance: _build_getattr(instance, MethodType(today, instance))))


class _ModuleGetattr(partial[Any]):
    """The `__getattr__` of a module that has bridges."""


def _build_getattr(module: ModuleType, today: Callable[[str], Any] | None) -> _ModuleGetattr:
    """Return a function that looks a name up among the bridges, and then asks the module's own `__getattr__`.

    Python itself takes the second step, from `__getattribute__` to `__getattr__`. A frame of ours in between would make
    the library attribute its warnings to us, and its filters would miss them.
    """
    is_removed = cache(lambda name: today is None or not _provides(today, name))

    def refuse(name: str) -> Any:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name, obj=module)

    class Lookup:
        def __getattribute__(self, name: str) -> Any:
            bridge = _find_name(module.__name__, name)
            if not (bridge and are_bridges_on() and may_read(sys._getframe(1), name) and is_removed(name)):
                raise AttributeError(name)
            _report(bridge, sys._getframe(1))
            return import_module(bridge.module) if bridge.kind == "module" else _build_value(bridge)

        __getattr__ = staticmethod(today or refuse)

    return _ModuleGetattr(getattr, Lookup())


def _find_name(module: str, name: str) -> Bridge | None:
    path = f"{module}.{name}"
    for bridge in reversed(list_bridges_of(module)):
        if bridge.path == path and bridge.kind in ("name", "module"):
            return bridge
    return None


def _provides(module_getattr: Callable[[str], Any], name: str) -> bool:
    """Return whether the installed version of the library still has a name, which it makes on demand."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns before it refuses some of its old names.
        try:
            module_getattr(name)
        except (AttributeError, ImportError):
            return False
    return True


class _RemovedMember:
    """A removed method or property. For code that may not read it, the class seems not to have it."""

    def __init__(self, bridge: Bridge, name: str) -> None:
        self.bridge, self.name = bridge, name

    def __get__(self, instance: object, cls: type) -> Any:
        if not (are_bridges_on() and may_read(sys._getframe(1), self.name)):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {self.name!r}")
        _report(self.bridge, sys._getframe(1))
        value = _build_value(self.bridge)
        return value.__get__(instance, cls) if hasattr(type(value), "__get__") else value


def _hide_removed_members(cls: Any) -> None:
    """Keep a tokenizer's `__getattr__`, which searches its classes, from returning a member that was just refused."""
    today = cls.__getattr__

    def __getattr__(self: object, name: str) -> Any:
        if isinstance(vars(cls).get(name), _RemovedMember):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return today(self, name)

    if not hasattr(today, _APPLIED):
        setattr(__getattr__, _APPLIED, ())
        cls.__getattr__ = __getattr__


def _replace_function(owner: Any, name: str, bridge: Bridge) -> None:
    """Replace a function or a method by one that hands its old calls to the bridge."""
    member = vars(owner).get(name)
    is_inherited = member is None and isinstance(owner, type) and hasattr(owner, name)
    if member is None and not is_inherited:  # The installed version of the library has no such function.
        return
    binding = type(inspect.getattr_static(owner, name))
    is_class_method = binding is classmethod or name == "__init_subclass__"
    is_static = binding is staticmethod or name == "__new__"
    today: Any = _call_inherited(owner, name, is_static) if is_inherited else member
    today = today.__func__ if isinstance(today, (classmethod, staticmethod)) else today
    if bridge in getattr(today, _APPLIED, ()):
        return
    replacement: Any = _wrap(today, bridge)
    if isinstance(owner, type) and (is_class_method or is_static):
        replacement = classmethod(replacement) if is_class_method else staticmethod(replacement)
    elif bridge.module == "numpy" and not isinstance(today, FunctionType):
        replacement = _NumpyFunction(today, replacement)
    setattr(owner, name, replacement)
    if isinstance(owner, ModuleType):
        _replace_in_parents(owner.__name__, name, today, replacement)
    elif isinstance(bound := vars(sys.modules[bridge.module]).get(name), MethodType) and bound.__func__ is today:
        # `random.sample` is the method of a hidden instance, and was bound before the method was replaced.
        setattr(sys.modules[bridge.module], name, MethodType(replacement, bound.__self__))


class _NumpyFunction:
    """A replacement that compares equal to NumPy's own function, and does not bind as a method either.

    NumPy passes its own function to `__array_function__`, where array libraries look it up in tables of `numpy.NAME`.
    """

    def __init__(self, today: Any, replacement: Callable[..., Any]) -> None:
        update_wrapper(self, replacement)
        self._today, self._replacement = today, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._today, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._today == other)

    def __hash__(self) -> int:
        return hash(self._today)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _call_inherited(cls: Any, name: str, is_static: bool) -> Callable[..., Any]:
    """Return a function that calls the method which comes after `cls`, as if `cls` still did not define it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "__new__":
            inherited = super(cls, args[0]).__new__
            return inherited(args[0]) if inherited is object.__new__ else inherited(*args, **kwargs)
        if is_static:
            return getattr(super(cls, cls), name)(*args, **kwargs)
        return getattr(super(cls, args[0]), name)(*args[1:], **kwargs)

    inherited = getattr(cls, name)
    return wraps(getattr(inherited, "__func__", inherited), updated=())(call)


def _wrap(today: Callable[..., Any], bridge: Bridge) -> Callable[..., Any]:
    when, kind = bridge.when, bridge.kind

    @wraps(today)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (when is not None and not when(args, kwargs)) or not are_bridges_on():
            return today(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_globals is globals() and frame.f_back:  # Another bridge of the same function.
            frame = frame.f_back
        if kind == "result" and not is_program(frame):
            warn_once(bridge.format_code("difference"), bridge.old, "that library's old release for its numbers", frame)
            return today(*args, **kwargs)
        _report(bridge, frame)
        return bridge.function(today, *args, **kwargs)

    # TorchScript compiles what `__prepare_scriptable__` returns, and cannot compile this wrapper.
    vars(call).setdefault("__prepare_scriptable__", lambda: today)
    setattr(call, _APPLIED, (*getattr(today, _APPLIED, ()), bridge))
    return call


def _replace_in_parents(module: str, name: str, today: object, replacement: object) -> None:
    """Replace the copies that the packages above have made, if they were imported before the bridge was applied."""
    while module := module.rpartition(".")[0]:
        if vars(sys.modules[module]).get(name) is today:
            setattr(sys.modules[module], name, replacement)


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
        _report(self.bridge, find_importer(sys._getframe(1)))
        contents = _build_value(self.bridge)
        source = SimpleNamespace(**contents) if isinstance(contents, Mapping) else contents

        def __getattr__(name: str) -> Any:
            if name == "__all__":
                return getattr(source, name, None) or [key for key in dir(source) if not key.startswith("_")]
            if name.startswith("__") or not (hasattr(source, name) and may_read(sys._getframe(1), name)):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(source, name)

        vars(module)["__getattr__"] = __getattr__
