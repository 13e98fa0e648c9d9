"""The attributes that `setup_metrics` adds to a metric."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from torch.nn import Module
from torchmetrics import Metric

from fabric_compat.comm.peers import Peers, find_peers


@dataclass(frozen=True)
class Link:
    """Ties a metric to the strategy that set it up. Users' pickles name this class."""

    strategy: object = None
    is_alone: bool = False

    def peers(self, group: Any = None) -> Peers:
        return (
            Peers() if self.is_alone and group is None else find_peers(self.strategy if group is None else None, group)
        )

    def __deepcopy__(self, memo: object) -> Link:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the strategy. Another process uses its own data axis."""
        return Link, (None, self.is_alone)


class Linked:
    """The attributes that we add to a metric. They are plain data, and `Checkpoint` saves the last two."""

    # `None` until it is set up.
    _link: Link | None = None
    # The number of the last exchange of states since a reset.
    _ticket: int | None = None
    # How many samples each update had, or -1 if their order is not known. Only metrics with lists need it.
    _rows_by_update: list[int] | None = None
    # Why an update was refused, after which the value would lack a batch.
    _refusal: str | None = None


if TYPE_CHECKING:
    from fabric_compat.metrics._merging import Reduction

    class LinkedMetric(Linked, Metric):
        """The type of a metric that has been set up."""

        _is_element_first: bool
        _reductions: dict[str, Reduction]  # type: ignore[assignment]

        def _peers_for_compute(self) -> Peers | None: ...


def list_metrics(root: Module) -> list[LinkedMetric]:
    return [cast("LinkedMetric", module) for module in list_modules(root) if isinstance(module, Metric)]


def list_modules(root: Module) -> list[Module]:
    """Like `root.modules()`, but without hashing metrics, which would hash every element of their list states."""
    found = {id(root): root}
    for child in list_children(root):
        found.update((id(module), module) for module in list_modules(child))
    return list(found.values())


def list_children(module: Module) -> list[Module]:
    return [child for child in module._modules.values() if child is not None]
