"""Attach a tracker to a `DataLoader`. Tracking does not change which batches the loader yields."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from fabric_compat.data.iterations import ResumableLoader, ResumePoint
from fabric_compat.data.resume.iterator import TrackedIterator
from fabric_compat.data.resume.tracker import LoaderTracker
from fabric_compat.data.resume.xla import is_device_loader, stop_reading_ahead
from fabric_compat.utils.classes import Reduction, make_subclass, put_mixin_first, reduce_as

_TRACKER = "_checkpoint_tracker"


def _unwrap(loader: object) -> Any:
    """Return the loader inside Fabric's wrapper and torch-xla's."""
    inner: Any = getattr(loader, "_dataloader", loader)
    is_from_strategy = inner is not loader and not isinstance(inner, DataLoader)
    return getattr(inner, "_loader", inner) if is_from_strategy or is_device_loader(inner) else inner


def needs_tracking(value: object) -> bool:
    """Return whether `value` is a loader that needs tracking. A loader with its own `state_dict` does not."""
    inner = _unwrap(value)
    return isinstance(inner, DataLoader) and not hasattr(inner, "state_dict")


def attach_tracker(loader: Any, place: str) -> LoaderTracker:
    """Return the loader's tracker, and attach one if it has none. `place` names the loader in errors."""
    inner, wrapped = _unwrap(loader), getattr(loader, "_dataloader", loader)
    if not inner.in_order and inner.num_workers:
        raise ValueError(f"{place} has in_order=False, so its batches depend on timing and it has no position.")
    tracker: LoaderTracker | None = vars(inner).get(_TRACKER)
    if tracker is None or tracker.loader is not inner:  # A copy of a loader holds the tracker of the original.
        tracker = vars(inner)[_TRACKER] = LoaderTracker(inner)
        inner.__class__ = _make_tracked_class(inner.__class__)
    if wrapped is not inner:
        stop_reading_ahead(wrapped)
    if loader is not wrapped:
        tracker.wrapper = loader
        loader.__class__ = put_mixin_first(_Watched, loader.__class__)
    return tracker


class _Tracked(DataLoader[object], ResumableLoader):
    def __iter__(self) -> Any:
        tracker = vars(self).get(_TRACKER)
        return TrackedIterator(tracker) if tracker and tracker.loader is self else super().__iter__()

    def _pop_resume_point(self) -> ResumePoint | None:
        """Return where an iteration has resumed, once. Metrics use it to find the padding."""
        if (tracker := self.__dict__.get(_TRACKER)) is None:
            return None
        point: ResumePoint | None = tracker.resume_point
        tracker.resume_point = None
        return point

    def __reduce_ex__(self, protocol: object) -> Reduction:
        """Copies and pickles are of the plain loader."""
        state = {name: value for name, value in vars(self).items() if name != _TRACKER}
        plain = DataLoader if type(self) is _Tracked else type(self).__bases__[0]
        return reduce_as(plain, state)


class _Watched:
    """A mixin for Fabric's loader wrapper.

    `zip` may drop its iterator before the first batch, which ends the iteration.
    """

    def __iter__(self) -> Iterator[object]:
        batches: Iterator[object] = super().__iter__()  # type: ignore[misc]
        tracker = vars(_unwrap(self)).get(_TRACKER)
        if tracker is not None and tracker.pending is not None and tracker.pending["position"] is not None:
            weakref.finalize(batches, tracker.end_pending_iteration, tracker.pending)
        return batches


@cache
def _make_tracked_class(cls: type) -> type:
    """Return a subclass with `_Tracked` last among its bases, so that the user's own `__iter__` still runs first."""
    if issubclass(cls, _Tracked) or cls is DataLoader:
        return _Tracked if cls is DataLoader else cls
    return make_subclass(cls.__name__, (cls, _Tracked), module=__name__, reduce=None)
