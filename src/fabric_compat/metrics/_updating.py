"""Run `update` and `forward` without the padding. The outermost call removes it for all metrics inside."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torchmetrics.wrappers import Running

from fabric_compat.data.iterations import Batch, UnknownPadding, find_current_batch, is_padding_ahead
from fabric_compat.diagnostics.warning import warn_on_rank_zero
from fabric_compat.metrics._link import list_metrics
from fabric_compat.metrics._trimming import Arguments, trim_arguments

if TYPE_CHECKING:
    from fabric_compat.metrics._link import LinkedMetric


class _UpdateState(threading.local):
    is_updating = False
    # Whether what is being counted is all padding, and will be forgotten.
    is_on_padding = False


update_state = _UpdateState()


def call_without_padding(root: Any, method: Callable[..., object], arguments: Arguments, *, has_value: bool) -> object:
    args, kwargs = arguments
    if update_state.is_updating:
        return method(*args, **kwargs)
    if root._link is None or (peers := root._link.peers()).size == 1:
        with _updating():
            return method(*args, **kwargs)
    metrics = list_metrics(root)
    try:
        batch = find_current_batch(arguments, root, in_this_thread=peers.is_xla)
        if batch is not None and batch.is_padded and batch.size is not None:
            args, kwargs = trim_arguments(args, kwargs, batch)
        elif batch is not None and batch.size is not None and is_padding_ahead():
            _warn_if_no_rows(root, arguments)
    except UnknownPadding as error:
        raise _reject_update(root, metrics, error) from None
    with _updating():
        if batch is not None and batch.is_all_padding:
            value = _compute_and_forget(metrics, method, arguments) if has_value else None
            _skip(metrics)
        else:
            value = method(*args, **kwargs)
    _record_rows(metrics, batch)
    return value


def _warn_if_no_rows(root: object, arguments: Arguments) -> None:
    """Announce at the first batch the error of the last. The program may leave its loop before that one."""
    if all(map(_is_number, (*arguments[0], *arguments[1].values()))):
        warn_on_rank_zero(
            f"{type(root).__name__} gets one value for the whole batch, so it will raise an error at this loader's "
            "last batch, which has repeated samples. Give it one value for each sample."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0


@contextmanager
def _updating() -> Iterator[None]:
    update_state.is_updating = True
    try:
        yield
    finally:
        update_state.is_updating = update_state.is_on_padding = False


def _reject_update(root: object, metrics: list[LinkedMetric], error: UnknownPadding) -> UnknownPadding:
    message = (
        f"{type(root).__name__} cannot leave out the samples that the sampler repeated, because {error}. "
        "Update it inside the loop over one loader, with one row for each sample. Or collect such rows with "
        "`gather_for_metrics`, and give them to a metric that has `sync_on_compute=False` and is not set up."
    )
    for metric in metrics:
        metric._refusal, metric._computed = message, None
    return UnknownPadding(message)


def _compute_and_forget(metrics: list[LinkedMetric], forward: Callable[..., object], arguments: Arguments) -> object:
    """Return the value of a batch of padding, and restore the states.

    The program expects a value, and with `dist_sync_on_step` the other ranks wait for this one.
    """
    before = [(metric, dict(vars(metric)), metric._copy_state_dict()) for metric in metrics]
    update_state.is_on_padding = True
    try:
        return forward(*arguments[0], **arguments[1])
    finally:
        for metric, attributes, states in before:
            vars(metric).update(attributes)
            for name, state in states.items():
                setattr(metric, name, state)


def _skip(metrics: list[LinkedMetric]) -> None:
    for metric in metrics:
        metric._computed = None
        if isinstance(metric, Running):  # Its window moves on with those of the other ranks.
            metric.base_metric.reset()
            for name, state in metric.base_metric._copy_state_dict().items():
                setattr(metric, f"{name}_{metric._num_vals_seen % metric.window}", state)
            metric._num_vals_seen += 1


def _record_rows(metrics: list[LinkedMetric], batch: Batch | None) -> None:
    is_known = batch is not None and batch.is_round_robin and batch.size is not None
    rows = (batch.size or 0) - len(batch.repeats) if batch is not None and is_known else -1
    for metric in metrics:
        if any(isinstance(default, list) for default in metric._defaults.values()):
            if metric._rows_by_update is None:
                metric._rows_by_update = []
            metric._rows_by_update.append(rows)
