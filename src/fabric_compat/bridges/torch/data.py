"""The old signatures and methods of `torch.utils.data`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fabric_compat.bridges.table import bridge_call, bridge_name
from fabric_compat.utils.types import Kwargs

if TYPE_CHECKING:
    from torch.utils.data import Dataset


@bridge_call(
    "torch.utils.data.sampler:Sampler.__init__",
    old="Sampler.__init__(data_source)",
    use="`super().__init__()`",
    when=lambda args, kwargs: len(args) + len(kwargs) == 2 and kwargs.keys() <= {"data_source"},
    rewrite={"data_source": None},
)
def drop_data_source(today: Callable[..., None], self: object, data_source: object) -> None:
    today(self)


def _prefetches_without_workers(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    workers = args[6] if len(args) > 6 else kwargs.get("num_workers", 0)
    return kwargs.get("prefetch_factor") == 2 and workers == 0


@bridge_call(
    "torch.utils.data.dataloader:DataLoader.__init__",
    old="DataLoader(prefetch_factor=2, num_workers=0)",
    use="`prefetch_factor=None` when there are no workers",
    when=_prefetches_without_workers,
    rewrite={"prefetch_factor": None},
)
def drop_prefetch_factor(today: Callable[..., None], *args: object, prefetch_factor: int, **kwargs: object) -> None:
    today(*args, **kwargs)


@bridge_name("torch.utils.data.dataloader:_BaseDataLoaderIter.next", use="`next(iterator)`", checked=False)
def build_next() -> Callable[[Iterator[object]], object]:
    return lambda iterator: next(iterator)


def _overrides_only_getitem(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether a loader would take batches from a subclass of `Subset` without calling its `__getitem__`."""
    for cls in type(args[0]).__mro__ if args else ():
        if "__getitems__" in vars(cls):
            return False
        if "__getitem__" in vars(cls):
            return True
    return False


def _get_items_one_by_one(dataset: Dataset[object], indices: list[int]) -> list[object]:
    return [dataset[index] for index in indices]


_SUBSET: Kwargs = {
    "old": "Subset.__getitem__ overridden alone",
    "use": "a `__getitems__` that returns `[self[index] for index in indices]`",
    "when": _overrides_only_getitem,
    "checked": False,
}


@bridge_call("torch.utils.data.dataset:Subset.__init__", **_SUBSET)
def add_getitems(today: Callable[..., None], self: Any, *args: object, **kwargs: object) -> None:
    type(self).__getitems__ = _get_items_one_by_one
    today(self, *args, **kwargs)


@bridge_call("torch.utils.data.dataset:Subset.__getitems__", **_SUBSET)
def call_getitem(today: Callable[..., object], self: Dataset[object], indices: list[int]) -> list[object]:
    """Serve a subset that never ran `Subset.__init__` in this process, such as one that a spawned worker unpickled."""
    return _get_items_one_by_one(self, indices)
