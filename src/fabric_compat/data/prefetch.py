"""Copying batches to a GPU on a side stream, so that a copy runs beside the step before it.

The loader is never advanced early, since that would move random draws and a checkpoint's position. The next batch is
only looked at, where its worker has left it, and its copies are used if the loader then gives those very tensors.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import cache
from queue import Empty
from typing import Any

import torch
from torch import Tensor

from fabric_compat.data.moving import make_object_mover, make_tensor_mover, map_plain
from fabric_compat.internals.torch_data import _MultiProcessingDataLoaderIter, next_result, replace_result_queue


def prefetch_batches(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    copier = _Copier(device)
    for batch in batches:
        moved = copier.take(batch)
        # `Checkpoint` keeps torch's iterator inside its own, and replaces it on a restore.
        copier.start(_arrived(getattr(batches, "_inner", batches)))
        yield moved


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _side_stream(device)
        self._move_tensor, self._move_other = make_tensor_mover(device), make_object_mover(device)
        # Each original is kept beside its copy, so that its id stays its own.
        self._started: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def start(self, batch: Any) -> None:
        self._started = {}
        map_plain(self._start_one, lambda other: other, batch)

    def take(self, batch: Any) -> Any:
        """The batch on the device, ready for the current stream."""
        current = torch.cuda.current_stream(self._device)

        def take_one(tensor: Tensor) -> Tensor:
            self._start_one(tensor)
            if (started := self._started.pop(_key(tensor), None)) is None:
                return self._move_tensor(tensor)
            # Or its memory could go to a later copy while the step still reads it.
            started[1].record_stream(current)
            return started[1]

        moved = map_plain(take_one, self._move_other, batch)
        current.wait_stream(self._stream)
        return moved

    def _start_one(self, tensor: Tensor) -> None:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_plain and not tensor.requires_grad and _key(tensor) not in self._started:
            with torch.cuda.stream(self._stream):
                self._started[_key(tensor)] = tensor, self._move_tensor(tensor)


def _key(tensor: Tensor) -> tuple[int, bool]:
    # A copy made in inference mode would be of no use to a training step.
    return id(tensor), torch.is_inference_mode_enabled()


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, because the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Results:
    """Stands in for the queue of the workers' results. torch gets from it what it would have got, in that order."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._taken: deque[Any] = deque()

    def get(self, timeout: float) -> Any:
        result = self._taken.popleft() if self._taken else self._queue.get(timeout=timeout)
        if isinstance(result, Exception):
            raise result
        return result

    def waiting(self) -> dict[int, Any]:
        """What has arrived, by the number of its task."""
        try:
            while True:
                self._taken.append(self._queue.get_nowait())
        except Empty:
            pass
        except Exception as error:  # torch explains it, when it gets this far.
            self._taken.append(error)
        return dict(each for each in self._taken if not isinstance(each, Exception))


def _arrived(iterator: Any) -> Any:
    """The next batch, if a worker has finished it. To wait for it would hold up the step."""
    if not isinstance(iterator, _MultiProcessingDataLoaderIter):
        return None
    results = replace_result_queue(iterator, _Results)
    return next_result(iterator, results.waiting())
