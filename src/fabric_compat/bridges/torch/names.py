"""The names and modules that torch has removed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fabric_compat.bridges.table import bridge_alias, bridge_module, bridge_name
from fabric_compat.utils.types import Kwargs

bridge_alias("torch:set_deterministic", "torch:use_deterministic_algorithms")
bridge_alias("torch:is_deterministic", "torch:are_deterministic_algorithms_enabled")
bridge_alias("torch._utils:_accumulate", "itertools:accumulate")
bridge_alias("torch.nn.modules.linear:_LinearWithBias", "torch.nn:Linear")
bridge_alias("torch.optim.adamw:Optimizer", "torch.optim:Optimizer")
bridge_alias("torch.optim.sgd:required", "torch.optim.optimizer:required")
bridge_alias("torch.testing:rand_like", "torch:rand_like")
bridge_alias("torch.testing:randn_like", "torch:randn_like")


@bridge_module(
    "torch._six",
    use="`math.inf`, `math.nan`, `str`, `int` and `collections.abc`",
    rewrite={
        "inf": "math:inf",
        "nan": "math:nan",
        "string_classes": "(str, bytes)",
        "int_classes": "builtins:int",
        "container_abcs": "collections.abc:",
        "queue": "queue:",
        "FileNotFoundError": "builtins:FileNotFoundError",
        "PY37": "True",
    },
)
def build_six() -> dict[str, object]:
    import collections.abc
    import math
    import queue

    return {
        "inf": math.inf,
        "nan": math.nan,
        "string_classes": (str, bytes),
        "int_classes": int,
        "container_abcs": collections.abc,
        "queue": queue,
        "FileNotFoundError": FileNotFoundError,
        "PY37": True,
    }


@bridge_name(
    "torch.optim:_multi_tensor",
    use="the optimizers of `torch.optim` with `foreach=True`",
    rewrite="{importlib:import_module}('torch.optim._multi_tensor')",
)
def import_multi_tensor() -> object:
    from importlib import import_module

    return import_module("torch.optim._multi_tensor")


_TYPE_VARIABLE: Kwargs = {"use": '`typing.TypeVar("T_co", covariant=True)`', "rewrite": f"{__name__}:T_co"}
T_co = TypeVar("T_co", covariant=True)


@bridge_name("torch.utils.data.dataloader:T_co", **_TYPE_VARIABLE)
@bridge_name("torch.utils.data.dataset:T_co", **_TYPE_VARIABLE)
@bridge_name("torch.utils.data.distributed:T_co", **_TYPE_VARIABLE)
@bridge_name("torch.utils.data.sampler:T_co", **_TYPE_VARIABLE)
def build_type_variable() -> object:
    return T_co


@bridge_name(
    "torch.autograd.gradcheck:zero_gradients",
    use="`tensor.grad = None`",
    rewrite=f"{{{__name__}:build_zero_gradients}}()",
)
def build_zero_gradients() -> Callable[[object], None]:
    from collections.abc import Iterable

    import torch

    def zero_gradients(x: object) -> None:
        if isinstance(x, torch.Tensor):
            if x.grad is not None:
                x.grad.detach_().zero_()
        elif isinstance(x, Iterable):
            for item in x:
                zero_gradients(item)

    return zero_gradients
