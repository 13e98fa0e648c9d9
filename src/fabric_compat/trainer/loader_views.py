"""What `trainer.train_dataloader` and `trainer.val_dataloaders` return, so that old and new spellings both work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class _View:
    """Stands for an object, passes for it in `isinstance`, and adds names that an old wrapper had."""

    def __init__(self, target: object, **added: object) -> None:
        vars(self).update(added, _target=target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_target"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._target.__reduce_ex__(protocol)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator[object]:
        yield from self._target

    def __getitem__(self, key: object) -> object:
        return self._target[key]


def _collect(loaders: object, name: str) -> object:
    if isinstance(loaders, Mapping):
        return {key: _collect(loader, name) for key, loader in loaders.items()}
    return (
        [_collect(loader, name) for loader in loaders]
        if isinstance(loaders, (list, tuple))
        else getattr(loaders, name, None)
    )


def view_training_loaders(loaders: object) -> object:
    datasets = _collect(loaders, "dataset")
    # A `ConcatDataset` has `datasets` of its own, but the old wrapper's hid them.
    return _View(
        loaders, loaders=loaders, dataset=_View(datasets, datasets=datasets), sampler=_collect(loaders, "sampler")
    )


class LoaderList(list[object]):
    """A list of one loader that also has the loader's attributes, as today's Trainer returns the loader itself."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self[0], name)


def list_loaders(loaders: object) -> object:
    return loaders if loaders is None or isinstance(loaders, (list, tuple, Mapping)) else LoaderList([loaders])
