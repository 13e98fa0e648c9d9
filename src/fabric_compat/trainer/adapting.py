"""Change Lightning's classes for the selected release, or let old arguments select a release that had them."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from fabric_compat.bridges.reporting import warn_once
from fabric_compat.config.releases import DEFAULT, ReleaseChoice, choose_release, release_named
from fabric_compat.config.settings import RELEASE_VARIABLE
from fabric_compat.internals.trainer import DISTRIBUTIONS, TrainerPackage, find_package
from fabric_compat.legacy.paths import TRAINER_CLASSES, resolve
from fabric_compat.utils import patches
from fabric_compat.utils.classes import combine_classes

ADAPTED_MODULES = (*DISTRIBUTIONS, *(f"{package}.cli" for package in DISTRIBUTIONS))
_adapted: set[str] = set()


def adapt_on_import(module: ModuleType) -> None:
    """Call this once for each of `ADAPTED_MODULES`."""
    if module.__name__ in DISTRIBUTIONS:
        patches.STOCK_TRAINER.wrap(vars(module)["Trainer"], "__init__", _initialise_stock_trainer)
    _adapt(module)


def adapt_to_release() -> None:
    """Make or undo the changes to the modules that are imported, after a release has been selected."""
    if not choose_release().release.has_old_trainer:
        patches.TRAINER_CLASSES.undo()
        _adapted.clear()
    for name in ADAPTED_MODULES:
        if name in sys.modules:
            _adapt(sys.modules[name])


def _adapt(module: ModuleType) -> None:
    if module.__name__ in _adapted or not choose_release().release.has_old_trainer:
        return
    from fabric_compat.trainer.classes import callbacks, cli, datamodule, loggers
    from fabric_compat.trainer.classes.module import adapt_module

    _adapted.add(module.__name__)
    if module.__name__ not in DISTRIBUTIONS:
        cli.adapt_cli(module)
        return
    for adapt in (adapt_module, datamodule.adapt_datamodule, callbacks.adapt_callbacks, loggers.adapt_loggers):
        adapt(TrainerPackage(module.__name__))


def _initialise_stock_trainer(today: Any, self: object, *args: object, **kwargs: object) -> None:
    from fabric_compat.config.trainer_spellings import find_release_accepting
    from fabric_compat.diagnostics.warning import is_rank_zero

    release = choose_release().release
    if "_old_state" not in vars(self):
        if release.has_old_trainer:
            warn_once("FC321", "Trainer", "`fabric_compat.install()` before the imports", sys._getframe(2))
        elif release is DEFAULT and (name := find_release_accepting(kwargs)):
            # The arguments come from a file or from options, where `run` could not see them.
            patches.CHILD_ENVIRONMENT.set_item(os.environ, RELEASE_VARIABLE, name)
            adapt_to_release()
            if is_rank_zero():
                ReleaseChoice(release_named(name), "implied by the Trainer's arguments").announce()
            own: type = type(self)
            old = resolve(TRAINER_CLASSES[find_package(own).name])
            self.__class__ = old if issubclass(old, own) else combine_classes(own, old)
            old.__init__(self, *args, **kwargs)
            return
    today(self, *args, **kwargs)
