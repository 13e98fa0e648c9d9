"""The old constructors of optimizers, and the results of optimizers and weight averaging that have changed."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fabric_compat.bridges.table import Predicate, bridge_call, bridge_difference, bridge_result
from fabric_compat.utils.types import Args

if TYPE_CHECKING:
    from torch.optim.swa_utils import AveragedModel


_HOOKS = [
    f"_optimizer_{method}_{time}_hooks"
    for method in ("step", "state_dict", "load_state_dict")
    for time in ("pre", "post")
]


def _lacks(attribute: str, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return bool(args) and not hasattr(args[0], attribute)


def _skips_base_constructor(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether some constructor of an optimizer calls no other. One that is being unpickled is still empty."""
    if not args or hasattr(type(args[0]), "__getattr__") or hasattr(type(args[0]), _HOOKS[0]):
        return False
    for cls in type(args[0]).__mro__:
        if cls.__module__.startswith("torch."):
            break
        code = getattr(inspect.unwrap(vars(cls)["__init__"]), "__code__", None) if "__init__" in vars(cls) else None
        if code is not None and {"__init__", _HOOKS[0]}.isdisjoint(code.co_names):
            return True
    return False


def add_missing_attributes(today: Callable[..., object], self: object, *args: object, **kwargs: object) -> object:
    """Give the optimizer's class the empty attributes that `Optimizer.__init__` would have set on each instance.

    They go on the class because torch now wraps the class's `step`, which reads the hooks of every other instance too.
    """
    for name in (*_HOOKS, "defaults"):
        if name in vars(self) or not hasattr(self, name):
            attribute: cached_property[object] = cached_property(lambda optimizer: OrderedDict())
            attribute.__set_name__(type(self), name)
            setattr(type(self), name, attribute)
    return today(self, *args, **kwargs)


_NEEDS_ATTRIBUTES: dict[str, Predicate] = {
    "zero_grad": partial(_lacks, "_optimizer_step_pre_hooks"),
    "state_dict": partial(_lacks, "_optimizer_state_dict_pre_hooks"),
    "load_state_dict": partial(_lacks, "_optimizer_load_state_dict_pre_hooks"),
    "__setstate__": _skips_base_constructor,
}
for _method, _when in _NEEDS_ATTRIBUTES.items():
    bridge_call(
        f"torch.optim.optimizer:Optimizer.{_method}",
        old="an optimizer that skips Optimizer.__init__",
        use="`super().__init__(optimizer.param_groups, optimizer.defaults)` in its constructor",
        when=_when,
        checked=False,
    )(add_missing_attributes)


def _has_whole_beta(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    betas = args[3] if len(args) > 3 else kwargs.get("betas")
    return isinstance(betas, Sequence) and any(type(beta) is int for beta in betas)


# `AdamW` calls this constructor too.
@bridge_call(
    "torch.optim.adam:Adam.__init__", old="Adam(betas=(0, ...))", use="`betas=(0.0, ...)`", when=_has_whole_beta
)
def convert_betas(today: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if len(args) > 3:
        today(*args[:3], tuple(map(float, args[3])), *args[4:], **kwargs)
    else:
        today(*args, **kwargs | {"betas": tuple(map(float, kwargs["betas"]))})


bridge_difference(
    "torch.optim.nadam:NAdam.__init__",
    old="torch.optim.NAdam",
    use="torch 1.13 for its exact numbers, which applied the momentum of each step twice in the bias correction",
)


def _copies_buffers(args: Args, kwargs: dict[str, object]) -> bool:
    return bool(args) and not getattr(args[0], "use_buffers", True) and any(True for _ in args[0].module.buffers())


@bridge_result(
    "torch.optim.swa_utils:AveragedModel.update_parameters",
    old="AveragedModel(use_buffers=False)",
    use="`update_bn` before evaluating the average, or `use_buffers=True`",
    when=_copies_buffers,
    checked=False,
)
def keep_buffers(today: Callable[..., None], self: AveragedModel, model: object) -> None:
    """Leave the average's buffers as they are. Today's torch overwrites them with those of the model."""
    before = [buffer.detach().clone() for buffer in self.module.buffers()]
    today(self, model)
    for buffer, value in zip(self.module.buffers(), before, strict=True):
        buffer.detach().copy_(value)
