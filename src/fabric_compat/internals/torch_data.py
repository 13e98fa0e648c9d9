"""Private names of torch's `DataLoader`."""

from __future__ import annotations

from typing import Any

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("torch", needed_for="Prefetching or resuming a loader"):
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

__all__ = ["_MultiProcessingDataLoaderIter"]


def replace_result_queue(iterator: _MultiProcessingDataLoaderIter, wrapper_class: type[Any]) -> Any:
    """Have a loader's iterator read its workers' results through a wrapper. Return the wrapper, which is made once."""
    if not isinstance(iterator._data_queue, wrapper_class):
        iterator._data_queue = wrapper_class(iterator._data_queue)
    return iterator._data_queue


def next_result(iterator: _MultiProcessingDataLoaderIter, unread: dict[int, Any]) -> Any:
    """The result that is due next, from those that came too early for the iterator or from those it has yet to read."""
    _, *early = iterator._task_info.get(iterator._rcvd_idx, (None,))
    return early[0] if early else unread.get(iterator._rcvd_idx)
