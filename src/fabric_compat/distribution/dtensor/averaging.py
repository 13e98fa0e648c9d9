"""Average, over the data axis, the gradients that FSDP does not reduce. DDP's reducer cannot take DTensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.distribution.dtensor.data_sharding import DataSharding
from fabric_compat.distribution.dtensor.groups import Axis, to_local
from fabric_compat.internals.torch_autograd import call_after_backward

BUCKET_BYTES = 25 * 2**20


@dataclass(eq=False)
class _Bucket:
    weights: list[Tensor]
    sizes: list[int]
    # One flag per weight, sent after the gradients, to tell whether any rank had a gradient.
    all_present: Tensor
    ready: set[int] = field(default_factory=set)
    sent: tuple[Tensor, dist.Work] | None = None
    # A gradient grew after it was sent, as under reentrant activation checkpointing.
    is_stale: bool = False

    def send(self, axis: Axis) -> None:
        gradients = [weight.grad for weight in self.weights]
        present = self.all_present
        if any(gradient is None for gradient in gradients):
            present = present.new_tensor([gradient is not None for gradient in gradients])
        pairs = zip(gradients, self.sizes, strict=True)
        parts = [present.new_zeros(size) if grad is None else to_local(grad).reshape(-1) for grad, size in pairs]
        flat = torch.cat([*parts, present]).div_(axis.size)
        self.sent = flat, dist.all_reduce(flat, group=axis.group, async_op=True)

    def receive(self) -> None:
        assert self.sent is not None
        flat, work = self.sent
        work.wait()
        *parts, present = flat.split([*self.sizes, len(self.sizes)])  # type: ignore[no-untyped-call]
        for index, (weight, part) in enumerate(zip(self.weights, parts, strict=True)):
            if weight.grad is None and present[index] != 0:
                weight.grad = torch.empty_like(weight)
            if weight.grad is not None:
                (own := to_local(weight.grad)).copy_(part.view(own.shape))


def _make_buckets(weights: Sequence[Tensor]) -> Iterator[_Bucket]:
    """Group the weights into buckets, in the order in which a backward pass will probably fill them."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}

    def close_bucket(dtype: torch.dtype) -> _Bucket:
        members = filling.pop(dtype)[0]
        present = torch.ones(len(members), dtype=dtype, device=members[0].device)
        return _Bucket(members, [to_local(member).numel() for member in members], present)

    for weight in reversed(weights):
        members, size = filling.get(weight.dtype, ([], 0))
        filling[weight.dtype] = [*members, weight], (size := size + to_local(weight).nbytes)
        if size >= BUCKET_BYTES:
            yield close_bucket(weight.dtype)
    yield from map(close_bucket, list(filling))


class GradientAverager:
    """Averages gradients in buckets during the backward pass.

    Buckets are sent in a fixed order, so ranks stay in step even if they use different weights. Averaging twice changes
    nothing, so gradients that were accumulated earlier stay right.
    """

    def __init__(
        self, weights: Sequence[Tensor], statistics: Sequence[Tensor], axis: Axis, data_sharding: DataSharding | None
    ) -> None:
        self._weights = [weight for weight in weights if weight.is_floating_point() or weight.is_complex()]
        self._statistics, self._axis, self._data_sharding = statistics, axis, data_sharding
        # FSDP sends on the same group, so beside it all buckets wait for one turn at the end of the backward pass.
        self._turn = None if data_sharding is None else data_sharding.lockstep.add_turn(self._join, -math.inf)
        self.is_enabled = True
        self._trained: list[bool] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        # How many buckets the current backward pass has sent.
        self._sent: int | None = None
        for weight in self._weights:
            was_trained = weight.requires_grad  # A frozen weight takes no hook, but may be thawed later.
            weight.requires_grad_(True).register_post_accumulate_grad_hook(self._on_gradient)  # type: ignore[no-untyped-call]
            weight.requires_grad_(was_trained)

    def forget_failed_backward(self) -> None:
        self._sent = None

    @torch.no_grad()
    def _on_gradient(self, weight: Tensor) -> None:
        if not self.is_enabled or not weight.requires_grad:
            return
        sent = self._begin() if self._sent is None else self._sent
        bucket = self._bucket_of[id(weight)]
        bucket.ready.add(id(weight))
        bucket.is_stale = bucket.sent is not None
        while self._turn is None and sent < len(self._buckets):
            if len((following := self._buckets[sent]).ready) < len(following.weights):
                break
            following.send(self._axis)
            sent += 1
        self._sent = sent

    def _begin(self) -> int:
        self._reset_buckets()
        if self._data_sharding is None:
            call_after_backward(self._finish)
        else:
            self._data_sharding.begin_backward()
            self._data_sharding.lockstep.call_before_end(self._finish_in_turn)
        return 0

    def average_statistics_at_end(self) -> None:
        """Average at the end of the running backward pass, even if none of our weights gets a gradient."""
        if self._statistics and self.is_enabled and self._sent is None and not torch.is_grad_enabled():
            self._sent = self._begin()

    def _finish_in_turn(self) -> None:
        assert self._data_sharding is not None and self._turn is not None
        self._data_sharding.lockstep.take(self._turn)
        self._join()
        self._sent = None

    def _join(self) -> None:
        """Average what there is so far. Gradients that are yet to come get a turn of their own."""
        sent, self._sent = self._sent, 0
        self._reset_buckets()
        self._finish()
        self._sent = sent

    def _reset_buckets(self) -> None:
        if (trained := [weight.requires_grad for weight in self._weights]) != self._trained:
            self._trained = trained
            self._buckets = list(_make_buckets([weight for weight in self._weights if weight.requires_grad]))
            self._bucket_of = {id(weight): bucket for bucket in self._buckets for weight in bucket.weights}
        for bucket in self._buckets:
            bucket.ready, bucket.sent, bucket.is_stale = set(), None, False

    @torch.no_grad()
    def _finish(self) -> None:
        sent, self._sent = self._sent, None
        for bucket in (*self._buckets[sent:], *(bucket for bucket in self._buckets if bucket.is_stale)):
            bucket.send(self._axis)
        for bucket in self._buckets:
            bucket.receive()
            bucket.sent = None
        if self._statistics:
            self._average_statistics()

    def _average_statistics(self) -> None:
        """Average the running statistics of batch norms, so that all ranks evaluate and save the same model."""
        flat = torch.cat([statistic.reshape(-1).double() for statistic in self._statistics])
        dist.all_reduce(flat, group=self._axis.group)
        parts = flat.div_(self._axis.size).split([statistic.numel() for statistic in self._statistics])  # type: ignore[no-untyped-call]
        for statistic, part in zip(self._statistics, parts, strict=True):
            statistic.data.copy_(part.view_as(statistic))
