"""What a metric keeps of the `Lite` that set it up, and of its own updates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from torchmetrics import Metric

from fabric_compat.comm.peers import Peers, find_peers


@dataclass(frozen=True)
class Link:
    strategy: object = None
    is_alone: bool = False

    def peers(self, group: Any = None) -> Peers:
        return (
            Peers() if self.is_alone and group is None else find_peers(self.strategy if group is None else None, group)
        )

    def __deepcopy__(self, memo: object) -> Link:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A strategy does not travel. Another process uses the data axis that it finds there."""
        return Link, (None, self.is_alone)


class Linked:
    """The attributes that we add to a metric. They are plain data, and `Checkpoint` saves the last two."""

    # `None` until it is set up.
    _link: Link | None = None
    # Of the last meeting since a reset.
    _ticket: int | None = None
    # How many samples each update had, or -1 if their order is not known. Only metrics with lists need it.
    _rows_by_update: list[int] | None = None
    # Why an update was refused, after which the value would lack a batch.
    _refusal: str | None = None


def metrics_in(root: Module) -> list[Any]:
    return [module for module in modules_in(root) if isinstance(module, Metric)]


def modules_in(root: Module) -> list[Module]:
    """As `root.modules()`, which hashes each metric, and with it every element of its lists."""
    found = {id(root): root}
    for child in children_of(root):
        found.update((id(module), module) for module in modules_in(child))
    return list(found.values())


def children_of(module: Module) -> list[Module]:
    return [module for module in module._modules.values() if module is not None]
