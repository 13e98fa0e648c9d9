"""The removed accelerator classes. In 1.5 each carried the precision plugin and the strategy."""

from __future__ import annotations

from fabric_compat.legacy._record import Record

ACCELERATOR_PARTS = ("precision_plugin", "training_type_plugin")


class Accelerator(Record):
    _successor = "Accelerator"
    _signatures = (ACCELERATOR_PARTS,)


class CPUAccelerator(Accelerator):
    _successor = "CPUAccelerator"


class GPUAccelerator(Accelerator):
    _successor = "CUDAAccelerator"


class TPUAccelerator(Accelerator):
    _successor = "XLAAccelerator"
