"""Private names of torch's dispatcher."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode

from fabric_compat.utils.types import Args, Kwargs

__all__ = ["Operator", "TorchDispatchMode", "bypass_function_modes", "list_written_arguments"]


def list_written_arguments(operator: Operator, args: Args, kwargs: Kwargs) -> list[object]:
    """Return the arguments that an ATen operator changes in place."""
    declared = operator._schema.arguments
    given = {**dict(zip((argument.name for argument in declared), args, strict=False)), **kwargs}
    return [given[argument.name] for argument in declared if argument.is_write and argument.name in given]


def bypass_function_modes() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return context
