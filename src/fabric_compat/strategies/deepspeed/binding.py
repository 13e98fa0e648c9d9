"""An engine and the program's optimizer, which DeepSpeed fills with its masters. The program never sees those."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.strategies.base import forbid_direct_use
from fabric_compat.strategies.deepspeed.gradients import discard
from fabric_compat.strategies.deepspeed.masters import follow_weights
from fabric_compat.strategies.deepspeed.state import Layout

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PER_LAYER = re.compile("adafactor|adamp$|sgdp$|lamb|lars|larc|muon|novograd|shampoo", re.IGNORECASE)
_OF_MODEL: Any = WeakIdKeyDictionary()


class EngineBinding:
    def __init__(self, model: Module, optimizer: Optimizer, initialize: Callable[[], Any]) -> None:
        self.optimizer, self._own_groups = optimizer, optimizer.param_groups
        self.layout: Layout = [(group, group["params"]) for group in optimizer.param_groups]
        self.weights = [weight for _, members in self.layout for weight in members]
        # DeepSpeed fails on a group with nothing to train.
        self._engine_layout: Layout = [
            (group, list(members)) for group, members in self.layout if any(member.requires_grad for member in members)
        ]
        self._show(self._engine_layout)
        try:
            self.engine = initialize()
            self._engine_layout = [(group, list(group["params"])) for group in optimizer.param_groups]
        finally:
            self._show(self.layout, self._own_groups)
        self._is_with_engine = False
        self.engine._backward_epilogue = self.with_engine()(self.engine._backward_epilogue)
        self._seen: Tensor | None = None
        self._has_masters = self.engine.optimizer is not optimizer
        forbid_direct_use(optimizer, unless=lambda _: self._is_with_engine)
        _route_zero_grad()
        _OF_MODEL[model] = weakref.ref(self)
        if self._has_masters and _PER_LAYER.search(name := type(optimizer).__name__) and self.engine.global_rank == 0:
            warnings.warn(
                f"DeepSpeed hands {name} flat pieces of the weights, so its statistics for each layer differ from "
                'those of plain torch. strategy="ddp_sharded" keeps the layers whole.',
                stacklevel=2,
            )

    def _show(self, layout: Layout, groups: list[dict[str, Any]] | None = None) -> None:
        self.optimizer.param_groups = [group for group, _ in layout] if groups is None else groups
        for group, members in layout:
            group["params"] = members

    @contextmanager
    def with_engine(self) -> Iterator[Any]:
        """Put the masters in the optimizer, for a call that looks for them there."""
        if self._is_with_engine:
            yield self.engine
            return
        if len(self.optimizer.param_groups) != len(self.layout):
            raise RuntimeError("DeepSpeed cannot add or remove a parameter group after `setup`. Do that before it.")
        self._show([(group, list(members)) for group, members in self._engine_layout])
        self._is_with_engine = True
        try:
            yield self.engine
            for (group, _), now in zip(self._engine_layout, self.optimizer.param_groups, strict=True):
                group.update(now)  # Loading one of DeepSpeed's own checkpoints makes new groups.
        finally:
            self._is_with_engine = False
            self._show(self.layout, self._own_groups)

    def _fingerprint(self) -> Tensor:
        """torch counts changes in place, but not those made through `.data`. The sum of the bits shows these."""
        held = [getattr(weight, "ds_tensor", weight).detach() for weight in self.weights]
        sums = [tensor.view(_INTEGERS[tensor.element_size()]).sum().to(self.engine.device) for tensor in held]
        return torch.stack([*sums, sums[0].new_tensor(sum(weight._version for weight in self.weights))])

    def follow_weights(self) -> None:
        if self._has_masters and (self._seen is None or not torch.equal(self._seen, self._fingerprint())):
            follow_weights(self.engine)

    def forget_weights(self) -> None:
        self._seen = None

    def step(self, **kwargs: Any) -> None:
        with self.with_engine() as engine:
            changes_weights = self._has_masters and engine.is_gradient_accumulation_boundary()
            if changes_weights:
                self.follow_weights()
            engine.step(**kwargs)
            if changes_weights:
                self._seen = self._fingerprint()

    def zero_gradients(self) -> None:
        # While the engine accumulates, the program goes on calling `zero_grad` for every batch.
        if self.engine.micro_steps % self.engine.gradient_accumulation_steps() == 0:
            discard(self.engine)


@cache
def _route_zero_grad() -> None:
    """For programs that call it on the model that they passed to `setup`. On the class, so that copies stay plain."""
    stock = Module.zero_grad

    @wraps(stock)
    def zero_grad(self: Module, *args: Any, **kwargs: Any) -> None:
        if (reference := _OF_MODEL.get(self)) is not None and (trained := reference()) is not None:
            trained.zero_gradients()
        else:
            stock(self, *args, **kwargs)

    Module.zero_grad = zero_grad  # type: ignore[method-assign]
