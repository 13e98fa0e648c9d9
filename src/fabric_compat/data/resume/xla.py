"""Make torch-xla's loader resumable. It reads many batches ahead in a thread, so its position is not the program's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from fabric_compat.data.iterations import ResumableLoader, ResumePoint
from fabric_compat.utils.classes import Reduction, has_base_named, make_subclass, reduce_as


def is_device_loader(loader: object) -> bool:
    return has_base_named(type(loader), "torch_xla", "MpDeviceLoader")


def stop_reading_ahead(loader: object) -> None:
    own: type = type(loader)
    loader.__class__ = _make_in_step_class(own)


class _InStep(ResumableLoader):
    """A mixin that reads each batch when the program asks for it, and ends a step where torch-xla's loader does."""

    _loader: Any
    _device: object
    _parallel_loader_kwargs: dict[str, Any]

    def __iter__(self) -> Iterator[object]:
        xla, model = import_module("torch_xla"), import_module("torch_xla.core.xla_model")
        options, count = self._parallel_loader_kwargs, 0
        steps = options.get("batches_per_execution", 1)
        for count, batch in enumerate(self._loader, 1):
            if count % steps == 0:
                xla.sync()
            yield model.send_cpu_data_to_device([batch], self._device, options.get("input_sharding"))[0]
        # Each step reseeds the device, so their number matters. The request that finds no batch counts too.
        if (count + 1) % steps == 0:
            xla.sync()
        xla.sync()

    def _pop_resume_point(self) -> ResumePoint | None:
        return self._loader._pop_resume_point() if isinstance(self._loader, ResumableLoader) else None

    def __reduce_ex__(self, protocol: object) -> Reduction:
        return reduce_as(type(self).__bases__[1], vars(self))


@cache
def _make_in_step_class(cls: type) -> type:
    return (
        cls if issubclass(cls, _InStep) else make_subclass(cls.__name__, (_InStep, cls), module=__name__, reduce=None)
    )
