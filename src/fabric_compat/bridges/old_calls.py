"""Replace a function or a method by one that hands its old calls to a bridge."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper, wraps
from types import FunctionType, MethodType, ModuleType
from typing import Any

from fabric_compat.bridges.callers import get_module_name, is_program
from fabric_compat.bridges.reporting import report_use, warn_once
from fabric_compat.bridges.switch import are_bridges_on
from fabric_compat.bridges.table import Bridge
from fabric_compat.utils import patches

# The attribute in which a replaced function lists the bridges that it applies.
_APPLIED = "_fabric_compat_bridges"
# These modules only pass on a call that the program asked for, so their caller counts instead.
_PASSING_ON = ("fabric_compat.", "lightning.fabric.wrappers", "hydra.", "jsonargparse.")


def replace_function(owner: object, name: str, bridge: Bridge) -> None:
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
    patches.BRIDGES.set_attribute(owner, name, replacement)
    if isinstance(owner, ModuleType):
        _replace_in_parents(owner.__name__, name, today, replacement)
        _keep_script_operator(today, replacement)
    elif isinstance(bound := vars(sys.modules[bridge.module]).get(name), MethodType) and bound.__func__ is today:
        # `random.sample` is the method of a hidden instance, and was bound before the method was replaced.
        patches.BRIDGES.set_attribute(sys.modules[bridge.module], name, MethodType(replacement, bound.__self__))


class _NumpyFunction:
    """A replacement that compares equal to NumPy's own function, and does not bind as a method either.

    NumPy passes its own function to `__array_function__`, where array libraries look it up in tables of `numpy.NAME`.
    """

    def __init__(self, today: object, replacement: Callable[..., object]) -> None:
        update_wrapper(self, replacement)
        self._today, self._replacement = today, replacement

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._today, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._today == other)

    def __hash__(self) -> int:
        return hash(self._today)

    def __reduce__(self) -> str:
        return str(self.__name__)


def _call_inherited(cls: Any, name: str, is_static: bool) -> Callable[..., object]:
    """Return a function that calls the method which comes after `cls`, as if `cls` still did not define it."""

    def call(*args: Any, **kwargs: Any) -> object:
        if name == "__new__":
            inherited = super(cls, args[0]).__new__
            return inherited(args[0]) if inherited is object.__new__ else inherited(*args, **kwargs)
        if is_static:
            return getattr(super(cls, cls), name)(*args, **kwargs)
        return getattr(super(cls, args[0]), name)(*args[1:], **kwargs)

    inherited = getattr(cls, name)
    return wraps(getattr(inherited, "__func__", inherited), updated=())(call)


def _wrap(today: Callable[..., object], bridge: Bridge) -> Callable[..., object]:
    when, kind = bridge.when, bridge.kind
    passing_on = (*_PASSING_ON, *bridge.through)

    @wraps(today)
    def call(*args: object, **kwargs: object) -> object:
        if (when is not None and not when(args, kwargs)) or not are_bridges_on():
            return today(*args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_back and get_module_name(frame).startswith(passing_on) and not is_program(frame):
            frame = frame.f_back
        if kind == "result" and not is_program(frame):
            if not bridge.quiet:
                advice = "that library's old release for its numbers"
                warn_once(bridge.format_code("difference"), bridge.old, advice, frame)
            return today(*args, **kwargs)
        if not bridge.quiet:
            report_use(bridge, frame)
        return bridge.function(today, *args, **kwargs)

    if inspect.isbuiltin(today):  # Pickle would follow the built-in function's own qualified name, and find that one.
        call.__qualname__ = bridge.attribute
    # Programs filter their options by `inspect.getfullargspec`, which reads `__signature__` but not `__wrapped__`.
    if isinstance(today, FunctionType):
        with suppress(ValueError, NameError):  # It wraps a built-in function, or its annotations cannot be evaluated.
            vars(call)["__signature__"] = inspect.signature(today)
    # TorchScript compiles what `__prepare_scriptable__` returns, and cannot compile this wrapper.
    vars(call).setdefault("__prepare_scriptable__", lambda: today)
    setattr(call, _APPLIED, (*getattr(today, _APPLIED, ()), bridge))
    return call


def _keep_script_operator(today: object, replacement: object) -> None:
    """Let TorchScript, which knows its operators by the identity of their functions, know the replacement too."""
    operators = getattr(sys.modules.get("torch.jit._builtins"), "_builtin_table", None)
    if operators and id(today) in operators:
        patches.BRIDGES.set_item(operators, id(replacement), operators[id(today)])


def _replace_in_parents(module: str, name: str, today: object, replacement: object) -> None:
    """Replace the copies that the packages above have made, if they were imported before the bridge was applied."""
    while module := module.rpartition(".")[0]:
        if vars(sys.modules[module]).get(name) is today:
            patches.BRIDGES.set_attribute(sys.modules[module], name, replacement)
