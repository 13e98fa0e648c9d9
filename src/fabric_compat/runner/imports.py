"""The import hook, which creates the modules that Lightning removed and patches the others as they are imported."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from fabric_compat.bridges.lightning.old_signatures import accept_old_spellings
from fabric_compat.bridges.patching import apply_bridges, apply_to_imported_modules
from fabric_compat.bridges.removed_names import find_removed_module
from fabric_compat.bridges.table import list_bridges_of, load_users_bridges
from fabric_compat.bridges.torch.loading import DEVICE_MIXIN_MODULES, allow_plain_data, stay_on_cpu_when_told
from fabric_compat.config import settings
from fabric_compat.legacy.paths import find_successor, old_modules
from fabric_compat.legacy.removed import REMOVED, explain_removal
from fabric_compat.runner._modules import add_old_names
from fabric_compat.trainer.adapting import ADAPTED_MODULES, adapt_on_import, adapt_to_release
from fabric_compat.utils import patches
from fabric_compat.utils.package_names import LIGHTNING_PACKAGES


def _is_in_lightning(name: str) -> bool:
    return name.partition(".")[0] in LIGHTNING_PACKAGES


# What the hook does to a module once it is imported, and a test of the module's name. `bridges/table.py` has the rest.
_ADJUSTMENTS: list[tuple[Callable[[ModuleType], None], Callable[[str], bool]]] = [
    (lambda _: stay_on_cpu_when_told(), lambda name: name in ("torch", *DEVICE_MIXIN_MODULES)),
    (lambda _: allow_plain_data(), lambda name: name == "torch"),
    (add_old_names, _is_in_lightning),
    (accept_old_spellings, _is_in_lightning),
    (adapt_on_import, lambda name: name in ADAPTED_MODULES),
]


def provide_old_paths() -> None:
    """Install the hook, and patch the modules that are already imported."""
    settings.paths_are_provided = True
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        stay_on_cpu_when_told()  # The overrides and the release may be new.
        apply_to_imported_modules()
        adapt_to_release()
        return
    apply_to_imported_modules()
    sys.meta_path.insert(0, finder := _Finder())
    patches.IMPORT_HOOK.record(partial(sys.meta_path.remove, finder))
    for name, module in list(sys.modules.items()):
        if _needs_adjusting(name) and getattr(module, "__name__", None) == name:
            _adjust(module)
    for path in settings.read_bridge_files():
        load_users_bridges(path)


def _needs_adjusting(name: str) -> bool:
    return any(applies_to(name) for _, applies_to in _ADJUSTMENTS)


def _adjust_and_bridge(name: str, module: ModuleType) -> None:
    _adjust(module)
    apply_bridges(name)


def _adjust(module: ModuleType) -> None:
    for adjust, applies_to in _ADJUSTMENTS:
        if applies_to(module.__name__):
            adjust(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _needs_adjusting(name) and not list_bridges_of(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = ThenCall(spec.loader, partial(_adjust_and_bridge, name))  # type: ignore[assignment]
            return spec
        if spec is None and (bridged := find_removed_module(name, sys._getframe(1))):
            return bridged
        if name in old_modules() or _has_successor(name):
            return ModuleSpec(name, _OldModuleLoader(), is_package=True)  # type: ignore[arg-type]
        # A program that only asks whether the module exists gets its answer rather than an error.
        if name in REMOVED and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(explain_removal(name))
        return spec


def _has_successor(name: str) -> bool:
    successor = find_successor(name)
    try:
        return successor is not None and (successor in sys.modules or find_spec(successor) is not None)
    except ModuleNotFoundError:
        return False


class ThenCall:
    """A loader that runs a module with its original loader and then passes the module to `function`."""

    def __init__(self, loader: Any, function: Callable[[ModuleType], None]) -> None:
        self.loader, self.function = loader, function

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        with _pause_collector():
            self.loader.exec_module(module)
        self.function(module)


@contextmanager
def _pause_collector() -> Iterator[None]:
    """Pause the garbage collector.

    Importing torch and Lightning spends a tenth of its time tracing permanent objects.
    """
    if not gc.isenabled():
        yield
        return
    with patches.PAUSED_COLLECTOR.temporarily():
        gc.disable()
        patches.PAUSED_COLLECTOR.record(_resume_collector)
        yield


def _resume_collector() -> None:
    if not gc.get_freeze_count():  # What the program has frozen must stay so.
        gc.freeze()
        gc.unfreeze()  # This moves the new objects to the oldest generation without tracing them.
    gc.enable()


class _OldModuleLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        add_old_names(module)
