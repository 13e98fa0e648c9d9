"""Copy batches to a GPU on a side stream, so that each copy overlaps with the previous step.

The loader is never advanced early, since that would change random draws and a checkpoint's position. We only peek at
the next batch in the workers' queue, and use its copies if the loader then yields those same tensors.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from queue import Empty
from typing import Any

import torch
from torch import Tensor

from fabric_compat.accelerators.cuda import get_current_stream, get_side_stream, use_stream
from fabric_compat.data.iterations import IteratorWrapper
from fabric_compat.data.moving import make_object_mover, make_tensor_mover, map_plain
from fabric_compat.internals.torch_data import _MultiProcessingDataLoaderIter, peek_next_result, replace_result_queue


def prefetch_batches(batches: Iterator[object], device: torch.device) -> Iterator[object]:
    copier = _Copier(device)
    for batch in batches:
        moved = copier.take(batch)
        # `Checkpoint` keeps torch's iterator inside its own, and replaces it on a restore.
        copier.start(_peek_next_batch(batches.inner if isinstance(batches, IteratorWrapper) else batches))
        yield moved


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, get_side_stream(device)
        self._move_tensor, self._move_other = make_tensor_mover(device), make_object_mover(device)
        # Each original is kept beside its copy, so that its id stays its own.
        self._started: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def start(self, batch: object) -> None:
        self._started = {}
        map_plain(self._start_one, lambda other: other, batch)

    def take(self, batch: object) -> object:
        """Return the batch on the device, ready for use in the current stream."""
        current = get_current_stream(self._device)

        def take_one(tensor: Tensor) -> Tensor:
            self._start_one(tensor)
            if (started := self._started.pop(_key(tensor), None)) is None:
                return self._move_tensor(tensor)
            # Otherwise a later copy could reuse its memory while the step still reads it.
            started[1].record_stream(current)
            return started[1]

        moved = map_plain(take_one, self._move_other, batch)
        current.wait_stream(self._stream)
        return moved

    def _start_one(self, tensor: Tensor) -> None:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_plain and not tensor.requires_grad and _key(tensor) not in self._started:
            with use_stream(self._stream):
                self._started[_key(tensor)] = tensor, self._move_tensor(tensor)


def _key(tensor: Tensor) -> tuple[int, bool]:
    # A copy made in inference mode would be of no use to a training step.
    return id(tensor), torch.is_inference_mode_enabled()


class _PeekableQueue:
    """A wrapper of the workers' result queue that allows peeking. torch gets the same results in the same order."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._taken: deque[Any] = deque()

    def get(self, timeout: float) -> object:
        result = self._taken.popleft() if self._taken else self._queue.get(timeout=timeout)
        if isinstance(result, Exception):
            raise result
        return result

    def peek(self) -> dict[int, object]:
        """Return the results that have arrived, by task number."""
        try:
            while True:
                self._taken.append(self._queue.get_nowait())
        except Empty:
            pass
        except Exception as error:  # torch adds an explanation when it reads this entry.
            self._taken.append(error)
        return dict(item for item in self._taken if not isinstance(item, Exception))


def _peek_next_batch(iterator: object) -> object:
    """Return the next batch if a worker has finished it, or else `None`, because waiting would delay the step."""
    if not isinstance(iterator, _MultiProcessingDataLoaderIter):
        return None
    results = replace_result_queue(iterator, _PeekableQueue)
    return peek_next_result(iterator, results.peek())
