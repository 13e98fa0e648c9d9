"""Bind a DeepSpeed engine to the program's optimizer.

DeepSpeed replaces the optimizer's parameters by flat fp32 copies, the master weights. The binding puts those into the
optimizer only while the engine works, so the program always sees its own parameters.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache, cached_property, wraps
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.strategies.base import forbid_direct_use
from fabric_compat.strategies.deepspeed.engine import Engine
from fabric_compat.strategies.deepspeed.gradients import discard_gradients
from fabric_compat.strategies.deepspeed.masters import (
    Fragment,
    can_locate_fragments,
    locate_fragments,
    update_master_weights,
)
from fabric_compat.strategies.deepspeed.state import Layout
from fabric_compat.utils import patches

_PER_LAYER = re.compile("adafactor|adamp$|sgdp$|lamb|lars|larc|muon|novograd|shampoo", re.IGNORECASE)
_BINDINGS = cast("MutableMapping[Module, Callable[[], EngineBinding | None]]", WeakIdKeyDictionary())


class EngineBinding:
    def __init__(self, model: Module, optimizer: Optimizer, initialize: Callable[[], Engine]) -> None:
        self.optimizer, self._own_groups = optimizer, optimizer.param_groups
        self.layout: Layout = [(group, group["params"]) for group in optimizer.param_groups]
        self.weights = [weight for _, members in self.layout for weight in members]
        # DeepSpeed fails on a group with nothing to train.
        self._engine_layout: Layout = [
            (group, list(members)) for group, members in self.layout if any(member.requires_grad for member in members)
        ]
        self._set_groups(self._engine_layout)
        try:
            self.engine = initialize()
            self._engine_layout = [(group, list(group["params"])) for group in optimizer.param_groups]
        finally:
            self._set_groups(self.layout, self._own_groups)
        self._is_with_engine = False
        self.engine._backward_epilogue = self.with_engine()(self.engine._backward_epilogue)
        self._last_fingerprint: Tensor | None = None
        self._has_masters = self.engine.optimizer is not optimizer
        forbid_direct_use(optimizer, unless=lambda _: self._is_with_engine)
        _patch_zero_grad()
        _BINDINGS[model] = weakref.ref(self)
        if self._has_masters and _PER_LAYER.search(name := type(optimizer).__name__) and self.engine.global_rank == 0:
            warn_user(
                f"DeepSpeed hands {name} flat pieces of the weights, so its statistics for each layer differ from "
                'those of plain torch. strategy="ddp_sharded" keeps the layers whole.'
            )

    def _set_groups(self, layout: Layout, groups: list[dict[str, object]] | None = None) -> None:
        self.optimizer.param_groups = [group for group, _ in layout] if groups is None else groups
        for group, members in layout:
            group["params"] = members

    @contextmanager
    def with_engine(self) -> Iterator[Engine]:
        """Put the master weights into the optimizer for the duration of a call to the engine."""
        if self._is_with_engine:
            yield self.engine
            return
        if len(self.optimizer.param_groups) != len(self.layout):
            raise RuntimeError("DeepSpeed cannot add or remove a parameter group after `setup`. Do that before it.")
        self._set_groups([(group, list(members)) for group, members in self._engine_layout])
        self._is_with_engine = True
        try:
            yield self.engine
            for (group, _), now in zip(self._engine_layout, self.optimizer.param_groups, strict=True):
                group.update(now)  # Loading one of DeepSpeed's own checkpoints makes new groups.
        finally:
            self._is_with_engine = False
            self._set_groups(self.layout, self._own_groups)

    @cached_property
    def _fragments(self) -> dict[Tensor, Fragment] | None:
        return locate_fragments(self.engine) if can_locate_fragments(self.engine) else None

    @cached_property
    def _needs_fingerprint(self) -> bool:
        """Whether to look for changes before updating. On a GPU, the host would have to wait for the answer."""
        return self._fragments is None or not all(fragment.master.is_cuda for fragment in self._fragments.values())

    def _compute_fingerprint(self) -> Tensor:
        """Return a checksum of the weights. torch's version counter alone would miss changes made through `.data`."""
        sums = [_sum_bits(getattr(weight, "ds_tensor", weight).detach()) for weight in self.weights]
        versions = torch.full_like(sums[0], sum(weight._version for weight in self.weights))
        return torch.stack([total.to(self.engine.device) for total in (*sums, versions)])

    def update_master_weights(self) -> None:
        """Bring the program's changes to the model's weights into the master weights."""
        last = self._last_fingerprint
        if not self._has_masters or (last is not None and torch.equal(last, self._compute_fingerprint())):
            return
        if self._fragments is None:
            self.engine.optimizer.refresh_fp32_params()
        else:
            update_master_weights(self._fragments)

    def forget_weights(self) -> None:
        self._last_fingerprint = None

    def step(self, **kwargs: object) -> None:
        with self.with_engine() as engine:
            changes_weights = self._has_masters and engine.is_gradient_accumulation_boundary()
            if changes_weights:
                self.update_master_weights()
            engine.step(**kwargs)
            if changes_weights and self._needs_fingerprint:
                self._last_fingerprint = self._compute_fingerprint()

    def zero_gradients(self) -> None:
        # While the engine accumulates, the program goes on calling `zero_grad` for every batch.
        if self.engine.micro_steps % self.engine.gradient_accumulation_steps() == 0:
            discard_gradients(self.engine)


def _sum_bits(tensor: Tensor) -> Tensor:
    """Sum the tensor's bytes as 64-bit words. torch would first copy any narrower integers to that width."""
    data = tensor.reshape(-1).view(torch.uint8)
    start = min(-data.storage_offset() % 8, len(data))
    end = start + (len(data) - start) // 8 * 8
    words = data[start:end].view(torch.int64) if end > start else data[:0]
    return words.sum() + torch.cat([data[:start], data[end:]]).sum()


@cache
def _patch_zero_grad() -> None:
    """Route `zero_grad` of a model that was passed to `setup` to its engine.

    The patch is on the class, so that copies of the model stay plain.
    """
    original = Module.zero_grad

    @wraps(original)
    def zero_grad(self: Module, *args: bool, **kwargs: bool) -> None:
        if (reference := _BINDINGS.get(self)) is not None and (binding := reference()) is not None:
            binding.zero_gradients()
        else:
            original(self, *args, **kwargs)

    patches.DEEPSPEED_ZERO_GRAD.set_attribute(Module, "zero_grad", zero_grad)
