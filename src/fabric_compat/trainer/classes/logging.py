"""`self.log` as it was: with dictionaries as values, and with the release's own weights for an epoch's mean."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fabric_compat.trainer.classes.members import Method
from fabric_compat.trainer.state import OldState, find_state, replace_helpers
from fabric_compat.utils.types import Kwargs

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule

_POSITIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_WITHOUT_EFFECT = ("tbptt_reduce_fx", "tbptt_pad_token")


def log_dict(today: Method, self: LightningModule, dictionary: Any, *args: object, **kwargs: Any) -> None:
    if find_state(self._trainer) is None or not (isinstance(dictionary, Mapping) and _has_old_keyword(kwargs)):
        today(self, dictionary, *args, **kwargs)
        return
    for name, value in dictionary.items():
        self.log(name, value, *args, **kwargs)  # type: ignore[arg-type]


def _has_old_keyword(kwargs: Kwargs) -> bool:
    return not kwargs.keys().isdisjoint((*_WITHOUT_EFFECT, "sync_dist_op"))


def log(today: Method, self: LightningModule, name: str, value: object, *args: object, **kwargs: Any) -> None:
    state = find_state(self._trainer)
    if state is None or len(args) > len(_POSITIONS):
        today(self, name, value, *args, **kwargs)
        return
    if args:
        kwargs.update(zip(_POSITIONS, args, strict=False))
    if isinstance(value, Mapping):
        for key, item in value.items():
            log(today, self, f"{name}/{key}", item, **kwargs)
        return
    if _has_old_keyword(kwargs):
        _drop_old_keywords(kwargs)
    results, release = self.trainer._results, state.release
    if release.weighs_by_first_entry and results is not None:
        if results.batch is not None and results.batch_size is None:
            results.batch_size = _measure_first_entry(results.batch)
        if isinstance(value, Tensor) and value.numel() > 1:
            value = value.float().mean()
    if not release.logs_leniently or _adapt_to_hook(self, state, name, kwargs):
        today(self, name, value, **kwargs)


def _drop_old_keywords(kwargs: Kwargs) -> None:
    for keyword in _WITHOUT_EFFECT:
        kwargs.pop(keyword, None)
    operation = str(kwargs.pop("sync_dist_op", None) or "mean").lower().rpartition(".")[2]
    if operation not in ("mean", "avg") and kwargs.get("sync_dist"):
        kwargs["reduce_fx"] = operation


def _measure_first_entry(batch: object) -> int:
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 1
    if isinstance(batch, str):
        return len(batch)
    if isinstance(batch, Iterable):
        return _measure_first_entry(next(iter(batch.values() if isinstance(batch, Mapping) else batch), 1))
    return 1


def _adapt_to_hook(model: LightningModule, state: OldState, name: str, kwargs: Kwargs) -> bool:
    """Change a call that only the oldest releases accepted into one that today's does. Return whether to make it."""
    hook, results = model._current_fx_name, model.trainer._results
    rules = state.package["trainer.connectors.logger_connector.fx_validator:_FxValidator.functions"].get(hook)
    if rules is None or results is None:
        return False
    if kwargs.get("on_step") and True not in rules["allowed_on_step"]:
        kwargs.update(on_step=False, on_epoch=True)
    if (earlier := results.get(f"{hook}.{name}")) is not None:
        kwargs.update({key: getattr(earlier.meta, key) for key in _POSITIONS[:-1]})
        kwargs["sync_dist"] = earlier.meta.sync.should
        kwargs["logger"] = kwargs["logger"] and None  # `True` would warn if there is no logger.
    return True


@contextmanager
def reduce_epochs_over_ranks(state: OldState) -> Iterator[None]:
    """Compute each epoch's logged values as with `sync_dist=True` inside the block, if the release did."""
    results = state.package["trainer.connectors.logger_connector.result:_ResultCollection"]
    today = results._get_cache

    def read(metric: Any, on_step: bool) -> object:
        if on_step or not metric.meta.on_epoch or metric._computed is not None:
            return today(metric, on_step)
        was_synced, metric.meta.sync.should = metric.meta.sync.should, True
        try:
            return today(metric, on_step)
        finally:
            metric.meta.sync.should = was_synced

    with replace_helpers(
        results, **{"_get_cache": staticmethod(read)} if state.release.reduces_epochs_over_ranks else {}
    ):
        yield
