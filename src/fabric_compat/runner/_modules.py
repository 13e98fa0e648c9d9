"""Lightning's modules as an old program sees them.

Their namespaces stay unchanged, so Lightning itself is unaffected.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module
from types import FrameType, ModuleType

from fabric_compat.bridges.callers import get_instruction, is_program
from fabric_compat.config.releases import choose_release
from fabric_compat.config.series import RECORDED_VERSIONS
from fabric_compat.legacy.paths import (
    EVERYTHING_ELSE,
    LIGHTNING_METRICS,
    REBINDINGS,
    find_successor,
    locate,
    old_modules,
    resolve,
)
from fabric_compat.legacy.removed import REMOVED, explain_removal
from fabric_compat.utils import patches
from fabric_compat.utils.package_names import INSTALLED_PACKAGES

_INSIDERS = {*INSTALLED_PACKAGES, "fabric_compat", "importlib", "_frozen_importlib"}
_METRIC = "fabric_compat.metrics:Metric"
_READS = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "IMPORT_STAR", "CALL_INTRINSIC_1"}
_WITH_REMOVED_NAMES = {path.rpartition(".")[0] for path in REMOVED}


def add_old_names(module: ModuleType) -> None:
    name = module.__name__
    has_old_names = name in old_modules() or name in _WITH_REMOVED_NAMES or find_successor(name) is not None
    if type(module) is ModuleType and (has_old_names or not REBINDINGS.keys().isdisjoint(vars(module))):
        patches.IMPORT_HOOK.set_attribute(module, "__class__", _OldModule)


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _show_version(installed: object, reader: FrameType) -> object:
    """Return the release's version to the program, and the installed one to libraries."""
    version = RECORDED_VERSIONS.get(choose_release().release.name)
    return version if version and is_program(reader) else installed


class _OldModule(ModuleType):
    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name == "__version__":
            return _show_version(value, sys._getframe(1))
        if (name != "__all__" and name not in REBINDINGS) or _get_package(frame := sys._getframe(1)) in _INSIDERS:
            return value
        if name == "__all__":
            return _with_old_names(self, value)
        home = str(getattr(value, "__module__", ""))
        if home == self.__name__ and _may_be_pickling(frame):
            return value
        rebinding = REBINDINGS[name]
        wanted = home.partition(".")[0] in INSTALLED_PACKAGES and getattr(choose_release().release, rebinding.behaviour)
        return rebinding.resolve_for(home) if wanted else value

    def __getattr__(self, name: str) -> object:
        module, path = self.__name__, f"{self.__name__}.{name}"
        is_made_by_us = vars(self).get("__file__") is None
        if name == "__all__" and (is_made_by_us or _get_package(sys._getframe(1)) not in _INSIDERS):
            successor = find_successor(module)
            listed = successor and resolve(f"{successor}:__all__")
            return _with_old_names(
                self, listed or [attribute for attribute in dir(self) if not attribute.startswith("_")]
            )
        if path in REMOVED:
            # `from ... import` replaces an AttributeError with a message of its own.
            raise (ImportError if get_instruction(sys._getframe(1)) == "IMPORT_FROM" else AttributeError)(
                explain_removal(path)
            )
        # Lightning keeps a few old modules alive in `sys.modules` only.
        if path in old_modules() or path in sys.modules:
            return import_module(path)
        is_dunder = name.startswith("__") and name != "__version__"
        target = None if is_dunder else locate(module, name)
        value = None if target is None else resolve(target)
        if isinstance(value, ModuleType) and find_successor(path) == value.__name__:
            return import_module(path)
        if target == _METRIC and choose_release().release.resets_metric_after_compute:
            value = resolve(f"{LIGHTNING_METRICS}:Metric")
        if value is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}", name=name, obj=self)
        return _show_version(value, sys._getframe(1)) if name == "__version__" else value

    def __dir__(self) -> list[str]:
        successor = find_successor(self.__name__)
        inherited = (successor and resolve(f"{successor}:__dict__")) or ()
        return sorted({*super().__dir__(), *old_modules().get(self.__name__, ()), *inherited} - {EVERYTHING_ELSE})

    def __reduce__(self) -> tuple[object, tuple[str]]:
        # cloudpickle knows modules by their exact type.
        return import_module, (self.__name__,)


def _with_old_names(module: ModuleType, names: Iterable[str]) -> list[str]:
    """Return the names that `from module import *` gives an old program."""
    old = [name for name in old_modules().get(module.__name__, ()) if not name.startswith(("_", EVERYTHING_ELSE))]
    return list(dict.fromkeys([*names, *old]))


def _may_be_pickling(frame: FrameType) -> bool:
    """Return whether `frame` may be pickling, which needs a class's own module to return that very class.

    pickle looks the name up from within a call, not with an attribute read. `find_class` is torch reading a checkpoint.
    """
    return get_instruction(frame) not in _READS and frame.f_code.co_name != "find_class"
