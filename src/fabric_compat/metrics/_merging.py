"""Merge the ranks' states into those of one metric that saw all the samples. The ranks do not communicate here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from fabric_compat.metrics._rows import concatenate, format_shapes, order_by_element, undo_round_robin
from fabric_compat.utils.types import StateDict

Reduction = Callable[..., object] | None
_CATS = (dim_zero_cat, torch.cat)
_ELEMENTWISE = (dim_zero_sum, dim_zero_mean, dim_zero_min, dim_zero_max)
_NOTHING = object()


class PackedList(NamedTuple):
    """A list of tensors that will be concatenated anyway, and so is sent as one tensor."""

    rows: Tensor | None
    lengths: list[int]


class RankStates(NamedTuple):
    """What one rank has counted."""

    states: StateDict
    updates: int
    # Whether its states are still the defaults.
    is_idle: bool
    # The number of samples in each update, if the sampler was round-robin.
    rows: list[int]


@dataclass(frozen=True)
class MergeRules:
    name: str
    reductions: Mapping[str, Reduction]
    defaults: Mapping[str, object]
    # Lightning's `Metric` gave the ranks' lists element by element, and torchmetrics gives them rank by rank.
    is_element_first: bool
    # torchmetrics' own `compute` methods do not care which rank, or which update, unreduced state is from.
    is_stock: bool


def pack_state(value: object, reduction: Reduction) -> object:
    if reduction not in _CATS or not isinstance(value, list) or not all(isinstance(item, Tensor) for item in value):
        return value
    return PackedList(concatenate(value) if value else None, [len(item) if item.ndim else 1 for item in value])


def is_default(value: object, default: object) -> bool:
    if isinstance(value, Tensor) and isinstance(default, Tensor):
        return value.shape == default.shape and bool((value == default.to(value.device)).all())
    return isinstance(value, list) and not value


def merge_states(shares: Sequence[RankStates], rules: MergeRules) -> dict[str, object]:
    if odd := {name for share in shares for name in share.states.keys() ^ shares[0].states.keys()}:
        raise RuntimeError(f"Only some ranks have the state `{min(odd)}` of {rules.name}. Add it on all of them.")
    order, states = _find_sample_order(shares, rules), {}
    for name, reduction in rules.reductions.items():
        try:
            states[name] = _merge_state(name, reduction, shares, rules, order)
        except (RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"The state `{name}` of {rules.name} cannot be combined over the ranks: {error}. "
                'Give it one shape on all ranks, or keep it as a list with `dist_reduce_fx="cat"` or `None`.'
            ) from error
    return states


def _merge_state(
    name: str, reduction: Reduction, shares: Sequence[RankStates], rules: MergeRules, order: Tensor | None
) -> object:
    values = [share.states[name] for share in shares]
    busy = [share.states[name] for share in shares if not share.is_idle] or values
    if all(isinstance(state, (list, PackedList)) for state in values):
        return _merge_lists(values, reduction, rules, order)
    # A list that `update` replaces with a tensor is still empty on a rank without data.
    busy = [state for state in busy if not isinstance(state, (list, PackedList)) or _get_lengths(state) != []]
    if not all(isinstance(state, Tensor) for state in busy):
        raise TypeError(f"the ranks hold {' and '.join(sorted({_name_type(state) for state in busy}))}")
    if reduction in _CATS:
        return concatenate(busy)
    if reduction in _ELEMENTWISE:
        return reduction(_stack(busy, rules.defaults.get(name)))
    if reduction is None and rules.is_stock:
        return busy[0] if len(busy) == 1 else _stack(busy, rules.defaults.get(name))
    by_rank = _stack_or_list(values if all(_fits(state, busy[0]) for state in values) else busy)
    return by_rank if reduction is None else reduction(by_rank)


def _name_type(value: object) -> str:
    return "list" if isinstance(value, PackedList) else type(value).__name__


def _fits(value: object, other: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.ndim, value.shape[1:]) == (other.ndim, other.shape[1:])


def _stack(tensors: list[Tensor], default: object) -> Tensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        # A default of one number takes its shape from the first samples.
        tensors = [tensor for tensor in tensors if not is_default(tensor, default)]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"its shapes are {format_shapes(tensors)}")
    return torch.stack(tensors)


def _stack_or_list(tensors: list[Tensor]) -> Tensor | list[Tensor]:
    if not all(_fits(tensor, tensors[0]) for tensor in tensors):
        raise ValueError(f"its shapes are {format_shapes(tensors)}")
    return torch.stack(tensors) if len({tensor.shape for tensor in tensors}) == 1 else tensors


def _merge_lists(lists: list[Any], reduction: Reduction, rules: MergeRules, order: Tensor | None) -> object:
    if all(isinstance(state, PackedList) for state in lists):
        if not (tensors := [state.rows for state in lists if state.rows is not None]):
            return []
        if order is None and rules.is_element_first:
            order = order_by_element([state.lengths for state in lists])
        return concatenate(tensors) if order is None else concatenate(tensors)[order]
    lists = [_as_list(state) for state in lists]
    groups = zip_longest(*lists, fillvalue=_NOTHING) if rules.is_element_first else lists
    if order is not None:
        return [concatenate([element for state in lists for element in state])[order]]
    elements = [element for group in groups for element in group if element is not _NOTHING]
    if reduction is None or reduction in _CATS or not elements:
        return elements
    return reduction(_stack(elements, None) if reduction in _ELEMENTWISE else elements)


def _as_list(value: list[object] | PackedList) -> list[object]:
    if not isinstance(value, PackedList):
        return value
    return [] if value.rows is None else list(value.rows.split_with_sizes(value.lengths))


def _get_lengths(value: Any) -> list[int] | None:
    if isinstance(value, PackedList):
        return value.lengths
    with suppress(TypeError):
        return [len(item) for item in value] if all(isinstance(item, Tensor) for item in value) else None
    return None


def _find_sample_order(shares: Sequence[RankStates], rules: MergeRules) -> Tensor | None:
    """Return the order that one process would have seen, if every growing state has one row per sample.

    States may refer to each other's rows, so either all are reordered or none is.
    """
    if not any(rows > 0 for share in shares for rows in share.rows) or any(-1 in share.rows for share in shares):
        return None
    for share in shares:
        expected = [rows for rows in share.rows if rows]
        for name, value in share.states.items():
            reduction = rules.reductions[name]
            if isinstance(value, PackedList) or (isinstance(value, list) and reduction is None and rules.is_stock):
                if _get_lengths(value) != expected:
                    return None
            elif isinstance(value, list) or reduction not in _ELEMENTWISE:
                return None
    return undo_round_robin([share.rows for share in shares])
