"""Arrange the results of `training_step` as each release passed them to the hooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from numbers import Number
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor

from fabric_compat.trainer.state import BatchOutputs, OldState
from fabric_compat.utils.tree import map_tensors
from fabric_compat.utils.types import Kwargs

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule

T = TypeVar("T")
_SECTIONS = ("log", "progress_bar")


def keep_output(state: OldState, output: T) -> T:
    """Return an output as it is kept until the epoch ends."""
    return map_tensors(Tensor.cpu, output) if state.removed.get("move_metrics_to_cpu") else output


def _drop_missing(outputs: Iterable[Kwargs | None]) -> list[Kwargs]:
    return [output for output in outputs if output is not None]


def _nest(output: Kwargs) -> list[Kwargs]:
    extra = {key: value for key, value in output.items() if key != "loss"}
    return [output if output.keys() & _SECTIONS else {"minimize": output.get("loss"), "extra": extra}]


def shape_batch_outputs(state: OldState) -> object:
    """Return the `outputs` of `on_train_batch_end`."""
    present = _drop_missing(state.batch_outputs)
    if state.release.nests_batch_outputs:
        return list(map(_nest, present))
    is_single = len(present) == 1 and (len(state.batch_outputs) == 1 or state.release.closes_gaps_in_outputs)
    return present[0] if is_single else present


def _group_by_optimizer(state: OldState, batches: list[BatchOutputs]) -> list[list[Kwargs]]:
    rows = map(_drop_missing, batches) if state.release.closes_gaps_in_outputs else batches
    return [_drop_missing(column) for column in zip_longest(*rows)]


def shape_epoch_outputs(state: OldState) -> list[Kwargs] | list[list[Kwargs]]:
    """Return the `outputs` of `training_epoch_end`. A level that has only one entry is left out."""
    release, batches = state.release, state.epoch_outputs or []
    width = max(map(len, batches), default=0)
    if width <= 1 or (len(batches) == 1 and not release.closes_gaps_in_outputs):
        return _drop_missing(output for batch in batches for output in batch)
    if not release.groups_outputs_by_optimizer:
        return list(filter(None, map(_drop_missing, batches)))
    groups = list(filter(None, _group_by_optimizer(state, batches)))
    if release.nests_batch_outputs and not state.frequencies:
        return groups + [[] for _ in range(width - len(groups))]
    return groups[0] if len(groups) == 1 and release.closes_gaps_in_outputs else groups


def shape_epoch_hook_outputs(state: OldState) -> object:
    """Return the `outputs` of `on_train_epoch_end`."""
    if not state.release.nests_batch_outputs:
        return shape_epoch_outputs(state)
    return [list(map(_nest, group)) for group in _group_by_optimizer(state, state.epoch_outputs or [])] or [[]]


def log_returned(model: LightningModule, result: object, hook: str) -> None:
    """Log a dictionary that a hook returned, as 1.0 to 1.2 did. Of a step, only the two sections count."""
    if not isinstance(result, Mapping):
        return
    to_logger, to_bar = (result.get(section) or {} for section in _SECTIONS)
    others = {} if hook == "training_step" else result
    previous, model._current_fx_name = model._current_fx_name, hook
    for name, value in {**others, **to_bar, **to_logger}.items():
        if isinstance(value, Number) or (isinstance(value, Tensor) and value.numel() == 1):
            model.log(name, value, prog_bar=name in to_bar, logger=None if name in to_logger else False)  # type: ignore[arg-type]
    model._current_fx_name = previous
