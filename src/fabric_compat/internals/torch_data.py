"""Private names of torch's `DataLoader`."""

from __future__ import annotations

from typing import Any

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("torch", needed_for="Prefetching or resuming a loader"):
    from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

__all__ = ["_BaseDataLoaderIter", "_MultiProcessingDataLoaderIter"]


def replace_result_queue(iterator: _MultiProcessingDataLoaderIter, wrapper_class: type[Any]) -> Any:
    """Wrap the queue from which a loader's iterator reads its workers' results, once, and return the wrapper."""
    if not isinstance(iterator._data_queue, wrapper_class):
        iterator._data_queue = wrapper_class(iterator._data_queue)
    return iterator._data_queue


def peek_next_result(iterator: _MultiProcessingDataLoaderIter, unread: dict[int, object]) -> object:
    """Return the next batch in order, from the iterator's buffer of early results or else from `unread`."""
    _, *early = iterator._task_info.get(iterator._rcvd_idx, (None,))
    return early[0] if early else unread.get(iterator._rcvd_idx)
