"""Unpickle the models and datasets that old programs cache with `torch.save` and read with a bare `torch.load`."""

from __future__ import annotations

import sys
from types import FunctionType

from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from fabric_compat.bridges.callers import is_program_module
from fabric_compat.serialization.unpickling import ACTIVATIONS, RestrictedUnpickler

# Copies of BERT's code define their activations by hand, and the layers keep them as attributes.
_OWN_ACTIVATIONS = {*ACTIVATIONS, "gelu_fast", "gelu_new", "quick_gelu", "swish"}
_CONTAINERS = (ConcatDataset, Subset, TensorDataset)


class CachedObjectUnpickler(RestrictedUnpickler):
    """Admits what Lite's `load` admits, the program's own datasets and activations, and torch's dataset containers.

    The datasets of installed packages stay refused, because some download files or unpickle their state unchecked.
    The program's other functions stay refused, because a pickle can call any function that it names.
    """

    def admits(self, value: object) -> bool:
        if isinstance(value, FunctionType):
            return value.__name__ in _OWN_ACTIVATIONS and _is_defined_by_program(value)
        is_own_dataset = isinstance(value, type) and issubclass(value, Dataset) and _is_defined_by_program(value)
        return is_own_dataset or any(value is cls for cls in _CONTAINERS) or super().admits(value)


def _is_defined_by_program(value: type | FunctionType) -> bool:
    file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    return is_program_module(value.__module__, file)
