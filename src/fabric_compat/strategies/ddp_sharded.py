"""`ddp_sharded` without FairScale: DDP, with each parameter's optimizer state on one rank only."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.comm.collectives import all_gather_to_cpu
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.strategies.base import OPTIMIZER_STATE, ShardedStrategy, forbid_direct_use
from fabric_compat.strategies.parameters import check_group_sizes, list_parameters
from fabric_compat.strategies.shards import Shard, add_outlines_of_other_ranks, merge_optimizer_states
from fabric_compat.utils.types import StateDict


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """Shards an existing optimizer. The two share their parameter groups, so an existing scheduler still works."""

    def __init__(self, plain: Optimizer) -> None:
        def make_local_optimizer(groups: list[StateDict], **_: object) -> Optimizer:
            # A copy, because not every optimizer can be constructed again from its `defaults`.
            duplicate = object.__new__(type(plain))
            vars(duplicate).update({name: value for name, value in vars(plain).items() if name != "step"})
            own = [weight for group in groups for weight in group["params"] if weight in plain.state]
            own += [key for key in plain.state if isinstance(key, str)]  # Some optimizers keep a counter there.
            duplicate.param_groups = groups
            duplicate.state = defaultdict(dict, {key: plain.state[key] for key in own})
            return duplicate

        super().__init__(plain.param_groups, make_local_optimizer, **plain.defaults)  # type: ignore[arg-type]
        plain.state.clear()
        plain.param_groups, self.state = self.param_groups, self.optim.state
        self._plain = plain
        forbid_direct_use(plain, unless=lambda called: called is not plain)
        self._consolidated: dict[int | str, StateDict] | None = None

    def step(self, closure: Callable[[], float] | None = None, **kwargs: object) -> Any:
        self._consolidated = None
        vars(self._plain)["_opt_called"] = True  # Otherwise its scheduler warns that it was never stepped.
        return super().step(closure, **kwargs)

    def _index_parameters(self) -> dict[Tensor, int]:
        return {param: index for index, param in enumerate(list_parameters(self))}

    def _gather_state(self) -> dict[int | str, StateDict]:
        require_all_ranks(OPTIMIZER_STATE)
        indices = self._index_parameters()
        own = {indices.get(key, key): state for key, state in self.optim.state.items()}
        return merge_optimizer_states(all_gather_to_cpu(own))

    def get_shards(self) -> StateDict:
        """Return the state with a `Shard` for each tensor, which is empty except on the rank that steps it."""

        def to_shard(tensor: Tensor) -> object:
            is_dense = tensor.ndim and tensor.layout is torch.strided
            return Shard(tuple(tensor.shape), tensor.detach()) if is_dense else tensor

        indices = self._index_parameters()
        own: dict[int | str, StateDict] = {
            indices.get(key, key): state if isinstance(key, str) else apply_to_collection(state, Tensor, to_shard)
            for key, state in self.optim.state.items()
        }
        return {
            "state": add_outlines_of_other_ranks(own, own),
            "param_groups": Optimizer.state_dict(self)["param_groups"],
        }

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state. Call this on all ranks; until the next step, any rank may then call `state_dict` alone."""
        self._consolidated = self._gather_state()

    def state_dict(self) -> dict[str, object]:
        state = self._gather_state() if self._consolidated is None else self._consolidated
        return {"state": state, "param_groups": Optimizer.state_dict(self)["param_groups"]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        saved = state_dict["param_groups"]
        check_group_sizes(saved, [len(group["params"]) for group in self.param_groups])
        ids, indices = [index for group in saved for index in group["params"]], self._index_parameters()
        groups = [
            {**group, "params": [ids[indices[weight]] for weight in local["params"]]}
            for group, local in zip(saved, self.optim.param_groups, strict=True)
        ]
        own = {index for group in groups for index in group["params"]} & state_dict["state"].keys()
        own |= {key for key in state_dict["state"] if isinstance(key, str)}
        self.optim.load_state_dict(
            {"state": {index: state_dict["state"][index] for index in own}, "param_groups": groups}
        )
        for group, loaded in zip(self.param_groups, self.optim.param_groups, strict=True):
            group.update({name: copy.copy(value) for name, value in loaded.items() if name != "params"})
        self.state, self._consolidated = self.optim.state, None


class DDPShardedStrategy(ShardedStrategy, DDPStrategy):
    def setup_environment(self) -> None:
        super().setup_environment()
        start_heartbeat()

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError('LBFGS needs all parameters at once and cannot be sharded. Pass strategy="ddp".')
        return optimizer if isinstance(optimizer, ZeroRedundancyOptimizer) else ShardedOptimizer(optimizer)

    def get_optimizer_state(self, optimizer: Optimizer) -> StateDict:
        return (
            optimizer.state_dict()
            if isinstance(optimizer, ShardedOptimizer)
            else super().get_optimizer_state(optimizer)
        )

    def get_optimizer_shards(self, optimizer: Optimizer) -> StateDict | None:
        return optimizer.get_shards() if isinstance(optimizer, ShardedOptimizer) else None

    def locate_optimizer_state(self, optimizer: Optimizer) -> Mapping[Tensor, Shard]:
        if not isinstance(optimizer, ShardedOptimizer):
            return {}
        others = set(list_parameters(optimizer)) - set(list_parameters(optimizer.optim))
        return {weight: Shard(tuple(weight.shape), weight.detach()).make_empty() for weight in others}
