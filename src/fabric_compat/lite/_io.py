"""`save` and `load` through the strategy's `CheckpointIO`, with our files in place of Fabric's own."""

from __future__ import annotations

import os
from typing import Any

from lightning.fabric.accelerators import XLAAccelerator
from lightning.fabric.plugins import TorchCheckpointIO, XLACheckpointIO
from lightning.fabric.strategies import Strategy

from fabric_compat.engines._copies import joined, with_class
from fabric_compat.engines._xla import on_cpu
from fabric_compat.lite._loading import load_file
from fabric_compat.lite._saving import save_file
from fabric_compat.translate._recipe import class_key

_STOCK = class_key(TorchCheckpointIO)


class _OurFiles:
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError(f"storage_options={storage_options!r} needs a `CheckpointIO` of your own that reads them.")
        save_file(checkpoint, path)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        return load_file(path, map_location, weights_only=bool(weights_only), trusted=weights_only is False)


def _with_our_files(io: Any) -> Any:
    """Put our reading and writing under a subclass of `TorchCheckpointIO`, where its `super()` calls arrive."""
    if isinstance(io, _OurFiles):
        return io
    if class_key(type(io)) in (_STOCK, class_key(XLACheckpointIO)) or io is None:
        return with_class(TorchCheckpointIO(), joined(_OurFiles, TorchCheckpointIO))
    if "_checkpoint_io" in vars(io):  # AsyncCheckpointIO, which wraps another or leaves the choice to the strategy.
        io._checkpoint_io = _with_our_files(io._checkpoint_io)
        return io
    stock = next((base for base in type(io).__mro__ if class_key(base) == _STOCK), None)
    own: type = type(io)
    return io if stock is None else with_class(io, joined(own, joined(_OurFiles, stock)))


def save(strategy: Strategy, content: object, filepath: Any) -> None:
    if not isinstance(filepath, (str, os.PathLike)):
        swapped = " Fabric's order is the other way round." if isinstance(content, (str, os.PathLike)) else ""
        raise TypeError(f"`save(content, filepath)` got a {type(filepath).__name__} as the path.{swapped}")
    if strategy.is_global_zero:
        content = on_cpu(content) if isinstance(strategy.accelerator, XLAAccelerator) else content
        _with_our_files(strategy.checkpoint_io).save_checkpoint(content, filepath)


def load(strategy: Strategy, filepath: Any, *, weights_only: bool | None, trusted: bool) -> Any:
    if weights_only and trusted:
        raise ValueError("weights_only=True and trusted=True contradict each other. Pass one of them.")
    io = _with_our_files(strategy.checkpoint_io)
    if weights_only is None and not trusted:
        return io.load_checkpoint(filepath)
    # An old `CheckpointIO` has no such parameter, and then says so.
    return io.load_checkpoint(filepath, weights_only=bool(weights_only))
