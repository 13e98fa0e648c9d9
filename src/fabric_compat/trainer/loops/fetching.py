"""Request, start and read loaders at the moments of an old release. Each of those can draw random numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice, pairwise, repeat
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import sized_len

from fabric_compat.internals import trainer_bases
from fabric_compat.trainer.hooks.calling import call_model
from fabric_compat.trainer.hooks.signatures import Hook
from fabric_compat.trainer.state import OldState, get_state, replace_helpers
from fabric_compat.utils.classes import combine_classes, view_as_class

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# A batch, its index, and the index of its loader.
Item = tuple[object, int, int]
_END = object()


def replace_loader_helpers(trainer: Trainer, module: str) -> AbstractContextManager[None]:
    """Give one of Lightning's loop modules our way to request and read loaders, for the length of the block."""
    package = get_state(trainer).package
    return replace_helpers(
        package[module],
        _request_dataloader=partial(_request_loaders, trainer),
        _select_data_fetcher=partial(_select_fetcher, package["loops.utilities:_select_data_fetcher"]),
        _set_sampler_epoch=partial(set_sampler_epoch, trainer),
        # Lightning 2 tries `iter` on anything but a `DataLoader`, which may draw numbers or start workers.
        _check_dataloader_iterable=lambda *_: None,
    )


def _request_loaders(trainer: Trainer, source: Any) -> object:
    state, is_training = get_state(trainer), source.name == "train_dataloader"
    if state.release.calls_loader_hooks:
        call_model(trainer, f"on_{source.name}")
    if trainer.overfit_batches and state.release.overfits_on_training_data:  # type: ignore[attr-defined]
        source = trainer.fit_loop._data_source
    loaders = state.package["trainer.connectors.data_connector"]._request_dataloader(source)
    combined = state.package["utilities.combined_loader:CombinedLoader"]
    if is_training:
        mode = state.removed.get("multiple_trainloader_mode")
        return loaders if mode is None or isinstance(loaders, combined) else combined(loaders, mode)
    if loaders is None or isinstance(loaders, list):
        return [loader for loader in loaders or () if loader is not None]
    return loaders


def set_sampler_epoch(trainer: Trainer, loader: object, epoch: int) -> None:
    """Tell a loader's samplers the epoch. No old release reached the samplers of several training loaders."""
    reaches_all = get_state(trainer).release.sets_epoch_of_every_sampler
    combined = trainer.fit_loop._combined_loader
    if combined.iterables is loader if trainer.training and combined is not None else reaches_all:
        for name in ("sampler", "batch_sampler") if reaches_all else ("sampler",):
            if callable(set_epoch := getattr(getattr(loader, name, None), "set_epoch", None)):
                set_epoch(epoch)


def _select_fetcher(today: Hook, trainer: Trainer, stage: str) -> object:
    fetcher = today(trainer, stage)
    stock: type = type(fetcher)
    if stock.__name__ == "_PrefetchDataFetcher":  # The other kind hands the program the iterator itself.
        fetcher = view_as_class(fetcher, combine_classes(LazyFetcher, stock))
        vars(fetcher).update(trainer=trainer, state=get_state(trainer), is_training=stage == "train")
    return fetcher


class LazyFetcher(trainer_bases.DataFetcher):
    """A fetcher that starts its loaders only when the first batch is due."""

    trainer: Trainer
    state: OldState
    is_training: bool
    _items: Iterator[Item] | None = None

    def __iter__(self) -> LazyFetcher:
        combined = self.combined_loader
        # A `CombinedLoader` knows its length only through an iterator, which need not have started.
        kind = self.state.package["utilities.combined_loader"]._SUPPORTED_MODES[combined._mode]["iterator"]
        combined._iterator = kind(combined.flattened, combined.limits)
        self.reset()
        return self

    def reset(self) -> None:
        super().reset()
        self._items = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_items": None}

    def start(self) -> None:
        """Start the loaders now. A limit on the batches is the training loop's business, and hidden from them."""
        combined = self.combined_loader
        if combined._mode == "sequential":
            self._items = self._read_in_turn()
            return
        is_endless = self.trainer.num_training_batches == float("inf") if self.is_training else self.length is None
        fetches_ahead = is_endless or self._fetches_ahead()
        if self.is_training:
            combined.limits = None
        # A `CombinedLoader` is its own iterator, and every `iter` starts it again.
        items = iter(iter(combined).__next__, _END)
        self.length = sized_len(combined)
        if len(combined.flattened) > 1 and self.length is not None:
            items = islice(items, self.length)  # One more fetch would start a loader again.
        self._items = self._read_together(_look_ahead(items, fetches_ahead))

    def __next__(self) -> Item:
        if self.done:
            raise StopIteration
        if self._items is None:
            self.start()
        assert self._items is not None
        self._start_profiler()
        try:
            return next(self._items)
        finally:
            self._stop_profiler()

    def _fetches_ahead(self) -> bool:
        release = self.state.release
        return release.fetches_training_batch_ahead if self.is_training else release.fetches_evaluation_batch_ahead

    def _read_together(self, items: Iterable[tuple[Item, bool]]) -> Iterator[Item]:
        for item, has_next in items:
            self.fetched += 1
            self.done = not has_next or (self.length is not None and self.fetched >= self.length)
            yield item

    def _read_in_turn(self) -> Iterator[Item]:
        loaders, limits = self.combined_loader.flattened, self.combined_loader.limits or []
        for loader_idx, (loader, limit) in enumerate(zip(loaders, limits, strict=True)):
            batches = _look_ahead(loader if limit else (), limit == float("inf") or self._fetches_ahead())
            for batch_idx, (batch, _) in enumerate(batches):
                if batch is not None:
                    yield batch, batch_idx, loader_idx
                if batch_idx + 1 >= limit:
                    if self.state.release.fetches_past_evaluation_limit:
                        next(batches, None)
                    break


def _look_ahead(items: Iterable[Any], fetches_ahead: bool) -> Iterator[tuple[Any, bool]]:
    """Pair each item with whether another may follow. Only fetching ahead, which starts now, can rule that out."""
    iterator = iter(items)
    if not fetches_ahead:
        return zip(iterator, repeat(True))
    pairs = pairwise(chain([next(iterator, _END)], iterator, [_END]))
    return ((item, following is not _END) for item, following in pairs if item is not _END)
