"""`gather_for_metrics`, which gathers a batch from all ranks without the samples that the sampler repeated."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabric_compat.comm.exchange import ExchangeRequest, exchange_states
from fabric_compat.comm.peers import Peers
from fabric_compat.data.iterations import Batch, UnknownPadding, find_current_batch
from fabric_compat.metrics._rows import concatenate, undo_round_robin
from fabric_compat.metrics._trimming import ARRAYS, drop_repeated_rows
from fabric_compat.utils.tree import rebuild

Batches = Sequence[Batch | None]
_ADVICE = "Gather inside the loop over one loader, with one row for each sample, and flatten or average afterwards."


def gather_without_padding(data: object, peers: Peers, device: torch.device, as_objects: bool) -> object:
    """Gather `data`. Every rank receives all data before checking it, so that all return or raise alike."""

    def offer() -> tuple[object, Batch | None]:
        if as_objects and not isinstance(data, (list, tuple, *ARRAYS)):
            raise TypeError(f"`use_gather_object=True` takes a list with one item a sample, not {type(data).__name__}.")
        try:
            return data, None if peers.size == 1 else find_current_batch(
                data, gather_without_padding, in_this_thread=peers.is_xla
            )
        except UnknownPadding as error:
            raise UnknownPadding(f"the padding cannot be left out, because {error}. {_ADVICE}") from None

    exchange = (
        None if peers.size == 1 else exchange_states(peers, ExchangeRequest("`gather_for_metrics`"), offer, device)
    )
    offers = [offer()] if exchange is None else exchange.values
    parts, batches = zip(*offers, strict=True)
    try:
        if as_objects:
            return _concatenate_samples([list(part) for part in parts], batches, "data")
        return _merge(parts, batches, "data")
    except UnknownPadding as error:
        raise UnknownPadding(f"`gather_for_metrics` cannot leave out the padding: {error}. {_ADVICE}") from None


def _merge(parts: Sequence[object], batches: Batches, place: str) -> object:
    # `None` and `[]` are what a rank without samples may pass.
    given = [(part, batch) for part, batch in zip(parts, batches, strict=True) if not _is_nothing(part)]
    if not given:
        return next((part for part in parts if part is not None), None)
    parts, batches = zip(*given, strict=True)
    fields = [_get_fields(part) for part in parts]
    if (
        len({None if field is None else frozenset(field) for field in fields}) > 1
        or len(set(map(_describe_kind, parts))) > 1
    ):
        found = [
            _describe_kind(part) if names is None else f"fields {list(names)}"
            for part, names in zip(parts, fields, strict=True)
        ]
        raise RuntimeError(
            f"`gather_for_metrics` needs one structure on all ranks, but {place} has "
            f"{' and '.join(dict.fromkeys(found))}. For a list of samples, pass `use_gather_object=True`."
        )
    if fields[0] is None and all(map(_may_be_columns, parts, batches)):
        raise RuntimeError(
            f"`gather_for_metrics` cannot tell whether {place} is a list of samples or of columns, such as those of a "
            "batch of strings. Pass columns as a tuple, or samples with `use_gather_object=True`."
        )
    if fields[0] is None:
        return _concatenate_samples(parts, batches, place)
    columns = {key: [field[key] for field in fields if field is not None] for key in fields[0]}
    return rebuild(parts[0], {key: _merge(column, batches, f"{place}[{key!r}]") for key, column in columns.items()})


def _is_nothing(part: object) -> bool:
    return part is None or (isinstance(part, (list, tuple, Mapping)) and not part)


def _may_be_columns(part: object, batch: Batch | None) -> bool:
    if batch is None or not isinstance(part, list) or len(part) < 2:
        return False
    return all(isinstance(column, (list, tuple)) and len(column) == batch.size for column in part)


def _describe_kind(part: object) -> str:
    return "a tensor" if isinstance(part, Tensor) else "an array" if isinstance(part, np.ndarray) else "objects"


def _get_fields(part: object) -> dict[object, object] | None:
    """Return the fields of a structure, or `None` for a list of samples. The answer never depends on a length."""
    if isinstance(part, Mapping):
        return dict(part)
    if dataclasses.is_dataclass(part):
        return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if isinstance(part, (list, tuple)):
        columns = ARRAYS if isinstance(part, list) else (*ARRAYS, list, tuple, Mapping)
        if hasattr(part, "_fields") or any(isinstance(column, columns) for column in part):
            return dict(enumerate(part))
    return None


def _concatenate_samples(parts: Sequence[object], batches: Batches, place: str) -> object:
    rows = [_get_rows(part, batch, place) for part, batch in zip(parts, batches, strict=True)]
    is_round_robin = all(
        batch is not None and batch.is_round_robin and len(row) == len(batch.kept)
        for row, batch in zip(rows, batches, strict=True)
    )
    order = undo_round_robin([[len(row)] for row in rows]) if is_round_robin else None
    try:
        if isinstance(rows[0], Tensor):
            return concatenate(rows).detach() if order is None else concatenate(rows)[order]
        if isinstance(rows[0], np.ndarray):
            array = np.concatenate([row for row in rows if len(row)] or rows[:1])
            return array if order is None else array[order.numpy()]
    except ValueError as error:
        raise RuntimeError(
            f"`gather_for_metrics` cannot join {place}: {error}. Pad it to one shape, or pass "
            "`use_gather_object=True` for a list of its rows."
        ) from None
    samples = [sample for row in rows for sample in row]
    return samples if order is None else [samples[index] for index in order.tolist()]


def _get_rows(part: object, batch: Batch | None, place: str) -> Any:
    if batch is not None and batch.is_padded and batch.size is not None:
        return drop_repeated_rows(part, batch, place)
    if isinstance(part, ARRAYS):
        rows: Any = part if part.ndim else part.reshape(1)
    else:
        rows = part if isinstance(part, (list, tuple)) else [part]
    return rows[:0] if batch is not None and batch.is_all_padding else rows
