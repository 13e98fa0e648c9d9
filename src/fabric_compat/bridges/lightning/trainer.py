"""Warn a `Trainer` program that the selected release does not apply to it."""

from __future__ import annotations

import sys
from functools import wraps
from types import ModuleType

from fabric_compat.bridges.reporting import warn_once
from fabric_compat.config.releases import choose_release
from fabric_compat.utils import patches

TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def warn_when_trainer_is_built(module: ModuleType) -> None:
    """Make the module's `Trainer` warn first, so that the warning also explains an error about a removed argument."""
    today = module.Trainer.__init__

    @wraps(today)
    def initialise(self: object, *args: object, **kwargs: object) -> None:
        release = choose_release().release
        if release.has_old_trainer:
            use = f"Lightning {release.name} itself for its numbers, or `fabric-compat check` to list what to port"
            warn_once("FC321", "Trainer", use, sys._getframe(1))
        today(self, *args, **kwargs)

    patches.TRAINER_WARNING.set_attribute(module.Trainer, "__init__", initialise)
