"""Make torch's `AveragedModel` follow a model whose weights are sharded.

If the average is sharded in the same way, each rank averages its own shards. An average that was never set up gets the
gathered weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.nn import Module
from torch.optim.swa_utils import AveragedModel

from fabric_compat.internals.unwrap import unwrap_for_state_dict
from fabric_compat.strategies.deepspeed.weights import release_gathered_parameters
from fabric_compat.strategies.fsdp_state import is_fsdp
from fabric_compat.utils import patches
from fabric_compat.utils.classes import is_dtensor, is_instance_if_imported

_sharded_models: WeakSet[Module] = WeakSet()


def allow_averaging(model: Module) -> None:
    """Let an `AveragedModel` work with this model, which a sharding strategy has just set up."""
    _sharded_models.add(model)
    _patch_averaged_model()


@cache
def _patch_averaged_model() -> None:
    original: Callable[[object, object], None] = AveragedModel.update_parameters  # type: ignore[assignment]

    @wraps(original)
    def update_parameters(self: AveragedModel, model: Module) -> None:
        parts = {*self.modules(), *model.modules()}
        for root in [root for root in _sharded_models if not parts.isdisjoint(root.modules())]:
            _free_gathered_weights(root)
        averages, weights = list(self.module.parameters()), list(model.parameters())
        if not any(map(_is_shard, (*averages, *weights))):
            original(self, model)
        elif not any(map(_is_shard, averages)):
            original(self, _stand_in(_gather_weights(self.module, model), model))
        else:
            _check_sharded_alike(averages, weights)
            own = _stand_in(list(map(_get_local_tensor, averages)), self.module)
            settings = {name: getattr(self, name) for name in ("n_averaged", "avg_fn", "multi_avg_fn", "use_buffers")}
            average = SimpleNamespace(module=own, parameters=own.parameters, **settings)
            original(average, _stand_in(list(map(_get_local_tensor, weights)), model))

    patches.AVERAGED_MODEL.set_attribute(AveragedModel, "update_parameters", update_parameters)


def _stand_in(parameters: Sequence[Tensor], model: Module) -> SimpleNamespace:
    return SimpleNamespace(parameters=lambda: parameters, buffers=model.buffers)


def _free_gathered_weights(model: Module) -> None:
    """Drop the copies that a forward pass has left gathered, because they would not see the update."""
    for module in model.modules():
        if is_instance_if_imported(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # type: ignore[operator]
        elif is_fsdp(module):
            from fabric_compat.internals.torch_fsdp import free_gathered_weights

            free_gathered_weights(module)
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        release_gathered_parameters()


def _is_shard(weight: Tensor) -> bool:
    return is_dtensor(weight) or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")


def _get_local_tensor(weight: Any) -> Tensor:
    local: Tensor = weight.detach().to_local() if is_dtensor(weight) else getattr(weight, "ds_tensor", weight)
    return local


def _check_sharded_alike(averages: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    def describe(weight: Tensor) -> object:
        return _is_shard(weight), getattr(weight, "placements", None), _get_local_tensor(weight).shape

    if list(map(describe, averages)) != list(map(describe, weights)):
        raise ValueError(
            "The `AveragedModel` is sharded in another way than the model. Set up its copy as you did the model, with "
            "`average.module = self.setup(average.module)`, or do not set it up at all."
        )


def _gather_weights(average: Module, model: Module) -> list[Tensor]:
    """Return the model's whole weights, in the order of the parameters of its copy."""
    state = unwrap_for_state_dict(model).state_dict()
    keys = {id(own): key for key, own in unwrap_for_state_dict(average).state_dict(keep_vars=True).items()}
    return [state[keys[id(weight)]] for weight in average.parameters()]
