"""Format a plan as a table, with the memory that one rank needs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fabric_compat.distribution._mesh import DeviceMesh, get_axis_sizes
from fabric_compat.distribution.planning.plan import ShardingPlan, Weight
from fabric_compat.utils.columns import align_columns

_INDEX = re.compile(r"(?<![^.])\d+(?=[./])")


@dataclass(frozen=True, repr=False)
class DryRun:
    """The bytes on the rank that holds the most. Activations and temporarily gathered weights are not included."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    _table: str

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes

    def __repr__(self) -> str:
        return f"<DryRun: {_format_size(self.total_bytes)} per rank>"

    def __str__(self) -> str:
        return (
            f"{self._table}\n\nPer rank: weights {_format_size(self.weight_bytes)}, "
            f"gradients {_format_size(self.gradient_bytes)}, "
            f"optimizer state {_format_size(self.optimizer_bytes)}, in all {_format_size(self.total_bytes)}"
        )


def make_dry_run(plan: ShardingPlan, mesh: DeviceMesh, optimizer_states: int) -> DryRun:
    if not isinstance(optimizer_states, int) or optimizer_states < 0:
        raise ValueError(f"optimizer_states={optimizer_states!r} is no count. Pass 2 for Adam, or 0 for plain SGD.")
    sizes = get_axis_sizes(mesh)

    def count_bytes(weight: Weight) -> int:
        return math.prod(weight.local_shape(sizes)) * weight.item_bytes

    rows = [
        (
            " = ".join(weight.names),
            "x".join(map(str, weight.shape)),
            _format_placement(weight),
            _format_size(count_bytes(weight)),
            _format_rule(weight),
        )
        for weight in plan.weights
    ]
    rows += [(f"{path}/output", "", f"stays split: {axis}", "", "") for path, axis in plan.split_outputs.items()]
    values = sum(math.prod(weight.shape) for weight in plan.weights)
    title = f"{values:,} parameters on {mesh.devices.size} ranks ({', '.join(f'{k}={n}' for k, n in sizes.items())})"
    table = "\n".join(align_columns([("parameter", "shape", "placement", "per rank", "rule"), *_fold_repeats(rows)]))
    trained = sum(count_bytes(weight) for weight in plan.weights if weight.is_trained)
    return DryRun(sum(map(count_bytes, plan.weights)), trained, optimizer_states * trained, f"{title}\n\n{table}")


def _format_placement(weight: Weight) -> str:
    return ", ".join(axis or "-" for axis in weight.axes) if any(weight.axes) else "replicated"


def _format_rule(weight: Weight) -> str:
    return (weight.reason or "").strip("`")


def _fold_repeats(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Merge the rows of three or more consecutive layers that differ only in their number."""
    alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in rows:
        alike.setdefault((_INDEX.sub("*", row[0], count=1), *row[1:]), []).append(row)
    folded = []
    for (name, *rest), members in alike.items():
        numbers = [int(found[0]) for member in members if (found := _INDEX.search(member[0]))]
        if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
            members = [(name.replace("*", f"{{{numbers[0]}..{numbers[-1]}}}", 1), *rest)]
        folded += members
    return folded


def _format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
