"""The base class of strategies that shard weights, gradients or optimizer state over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.strategies.shards import Shard
from fabric_compat.utils.types import StateDict

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
OPTIMIZER_STATE = "`optimizer.state_dict()`"
MODEL_STATE = "`model.state_dict()`"
MODEL_LOADING = "`model.load_state_dict()`"
CANNOT_COPY = (
    "Under DeepSpeed and FSDP, and on a mesh, a model cannot be copied or pickled once it is set up. "
    "Copy it before `setup`, or use `model.state_dict()`."
)

_KEEPS_SHARDS = ContextVar("keeps_shards", default=False)
is_keeping_shards = _KEEPS_SHARDS.get


@contextmanager
def keep_shards() -> Iterator[None]:
    """Within this context, `state_dict()` on a mesh returns DTensors and gathers nothing."""
    token = _KEEPS_SHARDS.set(True)
    try:
        yield
    finally:
        _KEEPS_SHARDS.reset(token)


class ShardedStrategy:
    """What Lite's wrappers need to know about a sharding strategy.

    Its `get_optimizer_state` returns the full state on every rank, in the layout of the plain optimizer.
    """

    # Whether `state_dict` has to be called on what `setup_module` returned, not on the user's model inside it.
    wrapper_holds_weights = False
    # Whether a model that is set up can be copied or pickled.
    copies_models = True
    # Whether `setup_module` brings the weights to the device itself, because the full model may not fit there.
    moves_models = False
    # Whether `setup_module` gives memory and values to a model that was built on the meta device.
    materializes_models = False
    # Whether the strategy keeps the gradients itself, instead of leaving them in each parameter's `.grad`.
    owns_gradients = False
    # Called when the program clips sharded gradients with torch's own functions.
    on_clipping_by_hand: Callable[[], None] = staticmethod(lambda: None)

    def get_optimizer_shards(self, optimizer: Optimizer) -> StateDict | None:
        """Return the full state with a `Shard` for each sharded tensor, or `None` if the state has to be gathered."""
        return None

    def locate_optimizer_state(self, optimizer: Optimizer) -> Mapping[Tensor, Shard]:
        """Return, for each parameter whose state is sharded, the part that this rank keeps."""
        return {}

    def reads_optimizer_state(self, optimizer: Optimizer) -> bool:
        """Return whether `load_optimizer_state` takes an `UnreadTensor` for a tensor of its parameter's shape."""
        return False

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, object]) -> None:
        optimizer.load_state_dict(state)

    def zero_gradients(self, owner: Optimizer | Module) -> bool:
        """Zero the gradients of `owner` and return `True`, or return `False` to leave that to `owner`."""
        return False


def forbid_direct_use(optimizer: Optimizer, unless: Callable[[Optimizer], bool]) -> None:
    """Make the optimizer that was passed to `setup` raise when it is used, because it no longer has the gradients or
    the state.
    """

    def check_caller(called: Optimizer, *_: object) -> None:
        if not unless(called):
            raise RuntimeError(
                "This strategy shards the optimizer, so the one that was passed to `setup` cannot be used any more. "
                "Keep what it returns: `model, optimizer = self.setup(model, optimizer)`."
            )

    for event in ("step", "state_dict", "load_state_dict"):
        if hasattr(optimizer, f"_optimizer_{event}_pre_hooks"):  # Not if it skips torch's constructor.
            getattr(optimizer, f"register_{event}_pre_hook")(check_caller)
