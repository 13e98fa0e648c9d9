"""Fabric's own private state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning.fabric.fabric import Fabric
from torch.optim import Optimizer


class InnerFabric(Fabric):
    """The Fabric inside a Lite, with plain names for the state that Lite has to reach."""

    @property
    def connector(self) -> Any:
        return self._connector

    @property
    def callbacks(self) -> list[object]:
        return self._callbacks

    @property
    def models_set_up(self) -> int:
        return self._models_setup

    def count_model(self) -> None:
        self._models_setup += 1

    def mark_launched(self) -> None:
        self._launched = True

    def require_launched(self) -> None:
        self._validate_launched()

    def require_separate_optimizer_setup(self, optimizers: Sequence[Optimizer]) -> None:
        self._validate_setup_optimizers(optimizers)
