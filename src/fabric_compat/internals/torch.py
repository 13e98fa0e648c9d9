"""Private names of torch that the import hook and the bridges need."""

from __future__ import annotations

from torch._weights_only_unpickler import _get_allowed_globals, _get_user_allowed_globals
from torch.jit._builtins import _register_builtin
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import _device_constructors


def get_weights_only_globals() -> dict[str, object]:
    """Return the classes and functions that `torch.load(weights_only=True)` admits, by their pickled names."""
    return {**_get_allowed_globals(), **_get_user_allowed_globals()}  # type: ignore[no-untyped-call]


def list_tensor_factories() -> list[str]:
    """Return the names of the functions that `with torch.device(...)` applies to. torch caches them at this call."""
    return [factory.__name__ for factory in _device_constructors()]


def script_as_builtin(function: object, name: str) -> None:
    """Make TorchScript take a Python function for torch's operator of this name, instead of compiling it."""
    _register_builtin(function, f"aten::{name}")


def allow_on_lazy_parameters(method: object) -> None:
    """Let the parameters of a lazy module accept a replaced method of `Tensor`. They know methods by identity."""
    UninitializedTensorMixin._allowed_methods.append(method)
