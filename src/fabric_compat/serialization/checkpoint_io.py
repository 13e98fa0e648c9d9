"""Route `save` and `load` through the strategy's `CheckpointIO`, replacing only Fabric's stock reading and writing."""

from __future__ import annotations

import inspect
import os
from contextvars import ContextVar
from typing import Any

from lightning.fabric.accelerators import XLAAccelerator
from lightning.fabric.plugins import TorchCheckpointIO, XLACheckpointIO
from lightning.fabric.strategies import Strategy

from fabric_compat.accelerators.xla import copy_xla_tensors_to_cpu
from fabric_compat.config.releases import Release
from fabric_compat.serialization.loading import load_file
from fabric_compat.serialization.saving import save_file
from fabric_compat.utils.classes import class_key, combine_classes, view_as_class
from fabric_compat.utils.devices import flush_xla
from fabric_compat.utils.overriding import find_stock_class, is_overridden

_STOCK = class_key(TorchCheckpointIO)
_is_saving = ContextVar("is_saving", default=False)


class _SafeCheckpointIO:
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: object = None) -> None:
        if storage_options is not None:
            raise TypeError(f"storage_options={storage_options!r} needs a `CheckpointIO` of your own that reads them.")
        save_file(checkpoint, path)

    def load_checkpoint(self, path: Any, map_location: object = "cpu", weights_only: bool | None = None) -> Any:
        return load_file(path, map_location, weights_only=bool(weights_only), trusted=weights_only is False)


def use_safe_io(io: Any) -> Any:
    """Return `io` with our reading and writing in place of `TorchCheckpointIO`'s, also for a subclass's `super()`
    calls.
    """
    if isinstance(io, _SafeCheckpointIO):
        return io
    if class_key(type(io)) in (_STOCK, class_key(XLACheckpointIO)) or io is None:
        return view_as_class(TorchCheckpointIO(), combine_classes(_SafeCheckpointIO, TorchCheckpointIO))
    if "_checkpoint_io" in vars(io):  # AsyncCheckpointIO, which wraps another or leaves the choice to the strategy.
        io._checkpoint_io = use_safe_io(io._checkpoint_io)
        return io
    stock = next((base for base in type(io).__mro__ if class_key(base) == _STOCK), None)
    own: type = type(io)
    return io if stock is None else view_as_class(io, combine_classes(own, combine_classes(_SafeCheckpointIO, stock)))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def _has_own(strategy: Strategy, name: str) -> bool:
    """Return whether the program has overridden the method, in a subclass or on the object."""
    ours = vars(strategy).get("_lite_methods", {}).get(name)
    return vars(strategy).get(name, ours) is not ours or is_overridden(type(strategy), name)


def save(strategy: Any, release: Release, content: object, filepath: object) -> None:
    """Call the program's `save_checkpoint` on every rank if its strategy has one, and otherwise write the file."""
    if not _is_path(filepath):
        swapped = " Fabric's order is the other way round." if _is_path(content) else ""
        raise TypeError(f"`save(content, filepath)` got a {type(filepath).__name__} as the path.{swapped}")
    if not _has_own(strategy, "save_checkpoint"):
        _write(strategy, content, filepath)
        return
    first = next(iter(inspect.signature(strategy.save_checkpoint).parameters), "").lower()
    takes_path_first = "path" in first or "file" in first or not release.has_old_strategy_methods
    token = _is_saving.set(True)
    try:
        strategy.save_checkpoint(*((filepath, content) if takes_path_first else (content, filepath)))
    finally:
        _is_saving.reset(token)


def save_for_strategy(strategy: Strategy, *args: Any, **kwargs: Any) -> None:
    """Stand in for the strategy's stock `save_checkpoint`, and take the arguments of 1.x as well as today's."""
    if "checkpoint" in kwargs or "filepath" in kwargs or (args and not _is_path(args[0])):
        _write(strategy, *args, **kwargs)
    elif _is_saving.get():  # An override has called `super()`, and `save` must not turn into a collective.
        _write_path_first(strategy, *args, **kwargs)
    else:
        find_stock_class(type(strategy)).save_checkpoint(strategy, *args, **kwargs)


def _write_path_first(
    strategy: Strategy, path: Any, state: object, storage_options: object = None, filter: object = None
) -> None:
    if filter:
        find_stock_class(type(strategy)).save_checkpoint(strategy, path, state, storage_options, filter)
    else:
        _write(strategy, state, path, storage_options)


def _write(strategy: Strategy, checkpoint: object, filepath: Any, storage_options: object = None) -> None:
    flush_xla()
    if strategy.is_global_zero:
        checkpoint = (
            copy_xla_tensors_to_cpu(checkpoint) if isinstance(strategy.accelerator, XLAAccelerator) else checkpoint
        )
        options = {} if storage_options is None else {"storage_options": storage_options}
        use_safe_io(strategy.checkpoint_io).save_checkpoint(checkpoint, filepath, **options)


def load(strategy: Any, filepath: object, *, weights_only: bool | None, trusted: bool) -> Any:
    """Call the program's `load_checkpoint` if its strategy has one, and otherwise read the file."""
    if weights_only and trusted:
        raise ValueError("weights_only=True and trusted=True contradict each other. Pass one of them.")
    owner = strategy if _has_own(strategy, "load_checkpoint") else use_safe_io(strategy.checkpoint_io)
    if weights_only is None and not trusted:
        return owner.load_checkpoint(filepath)
    # An old `CheckpointIO` or strategy has no such parameter, and then says so.
    return owner.load_checkpoint(filepath, weights_only=bool(weights_only))


def load_for_strategy(
    strategy: Strategy,
    path: object = None,
    state: object = None,
    strict: bool = True,
    weights_only: bool | None = None,
    *,
    checkpoint_path: object = None,
) -> Any:
    """Stand in for the strategy's stock `load_checkpoint`. Without a `state` to fill, it reads as `load` does."""
    path = path if checkpoint_path is None else checkpoint_path
    if state is not None:
        return find_stock_class(type(strategy)).load_checkpoint(
            strategy, path, state, strict, weights_only=weights_only
        )
    options = {} if weights_only is None else {"weights_only": weights_only}
    return use_safe_io(strategy.checkpoint_io).load_checkpoint(path, **options)
