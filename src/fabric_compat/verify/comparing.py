"""Find the first step at which two runs differ, and the likely cause."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabric_compat.utils.columns import align_columns
from fabric_compat.verify._steps import Step, distance, name_first_difference
from fabric_compat.verify.running import Trace

SAME = "same"
Row = tuple[str, str, str, str, str]
_HEAD: Row = ("step", "rank", "batches", "losses", "weights")
# Further findings with the effect of one that a cause names: those about a Trainer, and the changed results of bridges.
_ALSO = {
    "FC101": ("FC503", "FC504"),
    "FC103": ("FC503", "FC504"),
    "FC540": ("FC565", "FC566"),
    "FC544": ("FC565", "FC566", "FC612", "FC613", "FC622", "FC682"),
    "FC524": ("FC563", "FC565", "FC567", "FC613", "FC680"),
}


@dataclass(frozen=True)
class Difference:
    step: int
    rows: list[Row]
    cause: str
    # The first tensor that differs, in words.
    tensor: str | None = None

    @property
    def codes(self) -> tuple[str, ...]:
        """The codes, or beginnings of codes, of the findings that could explain it."""
        named = re.findall(r"FC\d+", self.cause)
        return (*named, *(code for first in named for code in _ALSO.get(first, ())))


def length(trace: Trace) -> int:
    return max(map(len, trace.steps.values()), default=0)


def find_first_difference(old: Trace, new: Trace, tolerance: float) -> Difference | None:
    sizes = [next((step[0].world_size for step in run.steps.values()), None) for run in (old, new)]
    if None not in sizes and sizes[0] != sizes[1]:
        return Difference(
            1, [], f"the devices: the old program has {sizes[0]} process(es) and the new one {sizes[1]} (FC101, FC111)"
        )
    for index in range(max(length(old), length(new))):
        histories = {
            rank: [run.steps.get(rank, [])[: index + 1] for run in (old, new)]
            for rank in sorted({*old.steps, *new.steps})
        }
        rows = {rank: _compare_step(index, rank, olds, news, tolerance) for rank, (olds, news) in histories.items()}
        if differing := [rank for rank, row in rows.items() if row[2:] != (SAME,) * 3]:
            # A rank with other batches makes every rank's weights differ, so it is the one to explain.
            rank = min(differing, key=lambda other: [cell == SAME for cell in rows[other][2:]])
            olds, news = histories[rank]
            cause = _guess_cause(rows[rank], index, olds, news, tolerance)
            tensor = _name_tensor(rows[rank], olds[index], news[index]) if min(len(olds), len(news)) > index else None
            return Difference(index + 1, list(rows.values()), cause, tensor and f"{tensor} on rank {rank}")
    return None


def _compare_step(index: int, rank: int, olds: Sequence[Step], news: Sequence[Step], tolerance: float) -> Row:
    if len(olds) <= index or len(news) <= index:
        cell = SAME if len(olds) == len(news) else f"{'old' if len(olds) > index else 'new'} only"
        return str(index + 1), str(rank), cell, cell, cell
    old, new = olds[index], news[index]
    batches = SAME if _have_same_batches(old, new, tolerance) else "differ"
    gap = distance(old.weights, new.weights)
    weights = SAME if gap <= tolerance else "differ" if math.isinf(gap) else f"differ by {gap:.0e}"
    return str(index + 1), str(rank), batches, _compare_losses(old.losses, new.losses, tolerance), weights


def _have_same_batches(old: Step, new: Step, tolerance: float) -> bool:
    """A program may fetch a batch that it never uses, as some Trainers did at the end of a limited validation."""
    fewer, more = sorted((old.batches, new.batches), key=len)
    if len(fewer) != len(more) and (not fewer or distance(old.weights, new.weights) > tolerance):
        return False
    rest = iter(more)
    return all(any(distance(batch, other) <= tolerance for other in rest) for batch in fewer)


def _name_tensor(row: Row, old: Step, new: Step) -> str | None:
    """Name what differs first in the order of a step: a batch, the weights before it, the loss, the weights after."""
    for number, pair in enumerate(zip(old.batches, new.batches, strict=False), 1) if row[2] != SAME else ():
        if name := name_first_difference(*pair):
            return f"`{name}` of batch {number} in this step"
    if name := name_first_difference(old.first_weights, new.first_weights):
        return f"`{name}` before the first step"
    if row[3] != SAME:
        return "the loss"
    name = name_first_difference(old.weights, new.weights)
    return name and f"`{name}` after the step"


def _compare_losses(olds: Sequence[float], news: Sequence[float], tolerance: float) -> str:
    if len(olds) != len(news):
        return f"{len(olds)} -> {len(news)} backward passes"
    for old, new in zip(olds, news, strict=True):
        if not (math.isclose(old, new, rel_tol=tolerance) or (math.isnan(old) and math.isnan(new))):
            return f"{old:.8g} -> {new:.8g}"
    return SAME


def _guess_cause(row: Row, index: int, olds: Sequence[Step], news: Sequence[Step], tolerance: float) -> str:
    if len(olds) <= index or len(news) <= index:
        return f"the {'new' if len(olds) > index else 'old'} program stopped before this step"
    old, new = olds[index], news[index]
    if row[2] != SAME:
        epochs = [[epoch for step in steps for epoch in step.epochs] for steps in (olds, news)]
        if other := next((pair for pair in zip(*epochs, strict=False) if pair[0] != pair[1]), None):
            return (
                f"set_epoch: the sampler's epoch is {other[0]} in the old program and {other[1]} in the new one (FC541)"
            )
        return "sample order: the rank has other samples (FC540), or its workers other seeds (FC542)"
    if old.dtypes != new.dtypes:
        before, now = " and ".join(old.dtypes), " and ".join(new.dtypes)
        return f"precision: the layers computed in {before}, and now in {now} (FC103, FC530)"
    if distance(old.first_weights, new.first_weights) > tolerance:
        return "the weights differ from the start: seeds (FC543, FC544), or a checkpoint that did not load (FC523)"
    if row[3] != SAME:
        return (
            "the forward pass, on the same batches and weights: its code, or random streams such as dropout's (FC544)"
        )
    return (
        "the update: `zero_grad` (FC524), the optimizer's state (FC403), clipping (FC532) or gradient averaging (FC521)"
    )


def table(same_steps: int, rows: Sequence[Row]) -> Iterator[str]:
    same: Row = ("1" if same_steps == 1 else f"1-{same_steps}", "all", SAME, SAME, SAME)
    lines = [_HEAD, *([same] if same_steps else []), *rows]
    if len(lines) > 1:
        yield from align_columns(lines)
