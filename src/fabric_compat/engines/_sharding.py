"""What Lite's wrappers ask of a strategy that spreads state over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

OPTIMIZER_STATE = "`optimizer.state_dict()`"
MODEL_STATE = "`model.state_dict()`"
MODEL_LOADING = "`model.load_state_dict()`"


class ShardsState:
    """Its `get_optimizer_state` returns the whole state on every rank, in the layout of the plain optimizer."""

    # Whether `state_dict` has to be called on what `setup_module` returned, not on the user's model inside it.
    wrapper_holds_weights = False
    # Called when the program clips sharded gradients with torch's own functions.
    on_clipping_by_hand: Callable[[], None] = staticmethod(lambda: None)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)

    def zero_gradients(self, owner: Optimizer | Module) -> bool:
        """Return whether the strategy has dealt with `owner.zero_grad()`."""
        return False
