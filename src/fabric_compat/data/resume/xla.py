"""Make torch-xla's loader resumable. It reads many batches ahead in a thread, so its position is not the program's."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from fabric_compat.data.iterations import ResumableLoader, ResumePoint
from fabric_compat.utils.classes import has_base_named, put_mixin_first


def is_device_loader(loader: object) -> bool:
    return has_base_named(type(loader), "torch_xla", "MpDeviceLoader")


def stop_reading_ahead(loader: object) -> None:
    own: type = type(loader)
    loader.__class__ = put_mixin_first(_InStep, own)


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
