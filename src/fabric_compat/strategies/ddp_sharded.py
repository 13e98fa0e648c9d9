"""`ddp_sharded` without FairScale: DDP, with each parameter's optimizer state on one rank only."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import move_data_to_device
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from fabric_compat.comm.rank_monitor import require_all_ranks, start_heartbeat
from fabric_compat.strategies.base import OPTIMIZER_STATE, ShardedStrategy, forbid_direct_use


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """Shards an optimizer that already exists. It keeps that one's groups, so a scheduler built on it still works."""

    def __init__(self, plain: Optimizer) -> None:
        def local(groups: list[dict[str, Any]], **_: object) -> Optimizer:
            # A copy, because not every optimizer can be constructed again from its `defaults`.
            twin = object.__new__(type(plain))
            vars(twin).update({name: value for name, value in vars(plain).items() if name != "step"})
            mine = [weight for group in groups for weight in group["params"] if weight in plain.state]
            mine += [key for key in plain.state if isinstance(key, str)]  # Some keep a counter of their own there.
            twin.param_groups, twin.state = groups, defaultdict(dict, {param: plain.state[param] for param in mine})
            return twin

        super().__init__(plain.param_groups, local, **plain.defaults)  # type: ignore[arg-type]
        plain.state.clear()
        plain.param_groups, self.state = self.param_groups, self.optim.state
        self._plain = plain
        forbid_direct_use(plain, unless=lambda called: called is not plain)
        self._consolidated: dict[Any, Any] | None = None

    def step(self, closure: Any = None, **kwargs: Any) -> Any:
        self._consolidated = None
        vars(self._plain)["_opt_called"] = True  # Or its scheduler warns that it was never stepped.
        return super().step(closure, **kwargs)

    def _indices(self) -> dict[torch.Tensor, int]:
        weights = (weight for group in self.param_groups for weight in group["params"])
        return {weight: index for index, weight in enumerate(weights)}

    def _gathered(self) -> dict[Any, Any]:
        require_all_ranks(OPTIMIZER_STATE)
        indices = self._indices()
        shares: list[Any] = [None] * self.world_size
        mine = {indices.get(key, key): move_data_to_device(state, "cpu") for key, state in self.optim.state.items()}
        torch.distributed.all_gather_object(shares, mine)
        whole = {key: state for share in shares for key, state in share.items()}
        return {key: whole[key] for key in sorted(whole, key=lambda key: (isinstance(key, str), key))}

    def consolidate_state_dict(self, to: int = 0) -> None:
        """After this call on every rank, any one may call `state_dict` alone, until the next step."""
        self._consolidated = self._gathered()

    def state_dict(self) -> dict[str, Any]:
        state = self._gathered() if self._consolidated is None else self._consolidated
        return {"state": state, "param_groups": Optimizer.state_dict(self)["param_groups"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        if [len(group["params"]) for group in saved] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("The saved optimizer state has other parameter groups than this optimizer.")
        ids, indices = [index for group in saved for index in group["params"]], self._indices()
        groups = [
            {**group, "params": [ids[indices[weight]] for weight in local["params"]]}
            for group, local in zip(saved, self.optim.param_groups, strict=True)
        ]
        mine = {index for group in groups for index in group["params"]} & state_dict["state"].keys()
        mine |= {key for key in state_dict["state"] if isinstance(key, str)}
        self.optim.load_state_dict(
            {"state": {index: state_dict["state"][index] for index in mine}, "param_groups": groups}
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

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return (
            optimizer.state_dict()
            if isinstance(optimizer, ShardedOptimizer)
            else super().get_optimizer_state(optimizer)
        )
