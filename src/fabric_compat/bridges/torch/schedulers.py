"""The old arguments, base class and resumed rates of the learning rate schedulers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call, bridge_difference, bridge_function, bridge_name, bridge_result
from fabric_compat.utils.types import Args, Kwargs

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler


_MODULE = "torch.optim.lr_scheduler"
# The position that `verbose` had in each constructor, where `self` is at 0. It always came last.
_VERBOSE_POSITIONS = {
    "LRScheduler": 3,
    "LambdaLR": 4,
    "MultiplicativeLR": 4,
    "StepLR": 5,
    "MultiStepLR": 5,
    "ConstantLR": 5,
    "LinearLR": 6,
    "ExponentialLR": 4,
    "SequentialLR": 5,
    "PolynomialLR": 5,
    "CosineAnnealingLR": 5,
    "ReduceLROnPlateau": 10,
    "CyclicLR": 14,
    "CosineAnnealingWarmRestarts": 6,
    "OneCycleLR": 15,
}
# All the rows for `verbose` share their words, so that a program is warned once.
_VERBOSE: Kwargs = {
    "old": "lr_scheduler.*(verbose=...)",
    "use": "the call without `verbose`. `scheduler.get_last_lr()` gives the rates",
}
# Marks a scheduler that was given `verbose`. One that only has an attribute of that name does its own printing.
_TOOK_VERBOSE = "_took_verbose"


def _passes_verbose(position: int, args: Args, kwargs: dict[str, object]) -> bool:
    return len(args) == position + 1 or "verbose" in kwargs


def keep_verbose(position: int, today: Callable[..., None], *args: object, **kwargs: object) -> None:
    if len(args) == position + 1:
        args, verbose = args[:-1], args[-1]
    else:
        verbose = kwargs.pop("verbose")
    vars(args[0]).update({"verbose": verbose, _TOOK_VERBOSE: True})
    today(*args, **kwargs)


for _name, _position in _VERBOSE_POSITIONS.items():
    _add = bridge_call(
        f"{_MODULE}:{_name}.__init__", when=partial(_passes_verbose, _position), rewrite={"verbose": None}, **_VERBOSE
    )
    _add(partial(keep_verbose, _position))


def _is_verbose(args: Args, kwargs: dict[str, object]) -> bool:
    return bool(args and getattr(args[0], _TOOK_VERBOSE, False) and args[0].verbose)


def _format_epoch(epoch: float) -> str:
    return f"{epoch:.2f}" if isinstance(epoch, float) else f"{int(epoch):05d}"


def print_lr(scheduler: object, is_verbose: bool, group: int, lr: float, epoch: float | None = None) -> None:
    if is_verbose:
        start = "Adjusting" if epoch is None else f"Epoch {_format_epoch(epoch)}: adjusting"
        print(f"{start} learning rate of group {group} to {lr:.4e}.")


def print_lrs(scheduler: LRScheduler, epoch: float | None) -> None:
    for index, group in enumerate(scheduler.optimizer.param_groups):
        print_lr(scheduler, True, index, group["lr"], epoch)


@bridge_call(f"{_MODULE}:LRScheduler._update_lr", when=_is_verbose, checked=False, **_VERBOSE)
def print_update(today: Callable[..., None], self: LRScheduler, epoch: int | None = None) -> None:
    today(self, epoch)
    print_lrs(self, epoch)


@bridge_call(f"{_MODULE}:CosineAnnealingWarmRestarts.step", when=_is_verbose, checked=False, **_VERBOSE)
def print_step(today: Callable[..., None], self: LRScheduler, epoch: float | None = None) -> None:
    today(self, epoch)
    print_lrs(self, self.last_epoch if epoch is None else epoch)


@bridge_call(f"{_MODULE}:ReduceLROnPlateau._reduce_lr", when=_is_verbose, checked=False, **_VERBOSE)
def print_reduction(today: Callable[..., None], self: LRScheduler, epoch: float) -> None:
    before = [float(group["lr"]) for group in self.optimizer.param_groups]
    today(self, epoch)
    for index, group in enumerate(self.optimizer.param_groups):
        if float(group["lr"]) != before[index]:
            print(f"Epoch {_format_epoch(epoch)}: reducing learning rate of group {index} to {group['lr']:.4e}.")


@bridge_name(f"{_MODULE}:LRScheduler.verbose", use="an attribute of your own", checked=False)
def get_default_verbose() -> bool:
    return False


bridge_function(f"{_MODULE}:LRScheduler.print_lr", print_lr, use="`print`")


@bridge_name(f"{_MODULE}:ReduceLROnPlateau.is_better", use="a comparison with `scheduler.best`", checked=False)
def build_is_better() -> Callable[..., object]:
    return lambda self, a, best: self._is_better(a, best)


@bridge_result(
    f"{_MODULE}:LRScheduler.__init__",
    old="isinstance(scheduler, _LRScheduler)",
    use="`LRScheduler`",
    when=lambda args, kwargs: bool(args) and not isinstance(args[0], sys.modules[_MODULE]._LRScheduler),
    checked=False,
    through=("",),
    quiet=True,
)
def restore_base_class(today: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Derive torch's schedulers from `_LRScheduler` again, which is an empty subclass beside them today.

    A loop that steps only instances of it would otherwise skip every scheduler without an error.
    """
    module = sys.modules[_MODULE]
    for cls in module.LRScheduler.__subclasses__():
        if cls.__module__.startswith("torch.optim.") and cls not in (module._LRScheduler, module.ReduceLROnPlateau):
            cls.__bases__ = (module._LRScheduler,)
    today(*args, **kwargs)


def _is_resuming(args: Args, kwargs: dict[str, object]) -> bool:
    return bool(args and getattr(args[0], "_is_initial", False) and args[0].last_epoch > 0)


def step_when_resuming(today: Callable[..., object], self: LRScheduler) -> object:
    """Let the constructor's own step change the optimizer's rate, as it did when `last_epoch` was given."""
    self._is_initial = False
    return today(self)


for _name in ("CosineAnnealingLR", "ExponentialLR", "LinearLR", "MultiplicativeLR", "PolynomialLR"):
    bridge_result(
        f"{_MODULE}:{_name}.get_lr",
        old=f"{_name}(last_epoch=...)",
        use="`scheduler.load_state_dict(...)` to resume",
        when=_is_resuming,
        checked=False,
        through=("torch.optim.",),
    )(step_when_resuming)


def _starts_with_milestone_zero(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    milestones = args[3] if len(args) > 3 else kwargs.get("milestones")
    return isinstance(milestones, (list, tuple)) and 0 in milestones


bridge_difference(
    f"{_MODULE}:SequentialLR.__init__",
    old="SequentialLR(milestones=[0])",
    use="the second scheduler alone",
    when=_starts_with_milestone_zero,
)
