"""The parameters that an optimizer holds, and the parameters that have replaced them.

Moving a model to XLA or sharding it over a mesh gives it new `Parameter` objects. An optimizer or a list that was built
earlier still holds the old ones, so stepping or clipping them would silently do nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence, Sized
from typing import cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

_REPLACEMENTS = cast("MutableMapping[Tensor, Tensor]", WeakIdKeyDictionary())


def record_replacements(replacements: Mapping[Tensor, Tensor]) -> None:
    """Remember the new parameter for each old one, for as long as the old one lives."""
    _REPLACEMENTS.update(replacements)


def was_replaced(param: Tensor) -> bool:
    return param in _REPLACEMENTS


def resolve_parameter(param: Tensor) -> Tensor:
    """Return the parameter that has replaced `param`, or else `param` itself."""
    return _REPLACEMENTS.get(param, param)


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups, in the order in which `state_dict()` numbers them."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def holds_replaced_parameters(optimizer: Optimizer) -> bool:
    return any(map(was_replaced, list_parameters(optimizer)))


def check_group_sizes(
    saved_groups: Iterable[Mapping[str, Sized]], sizes: Sequence[int], *, name: str = "This optimizer"
) -> None:
    """Raise a `ValueError` unless the saved `param_groups` have as many parameters as `sizes` lists for each group."""
    if (saved_sizes := [len(group["params"]) for group in saved_groups]) != list(sizes):
        raise ValueError(
            f"{name} has groups of {list(sizes)} parameters, but was saved with {saved_sizes}. "
            "An optimizer cannot load the state of other parameter groups."
        )
