"""Make the classes that kept their name but changed their arguments accept the old arguments too."""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType

from fabric_compat import legacy
from fabric_compat.bridges.lightning.old_environments import accept_old_subclasses, offer_old_methods
from fabric_compat.bridges.lightning.old_subclasses import (
    complete_accelerator,
    complete_strategy,
    complete_subclasses,
    restore_autocast_hook,
)
from fabric_compat.config.releases import choose_release
from fabric_compat.legacy.accelerators import ACCELERATOR_PARTS
from fabric_compat.utils import patches
from fabric_compat.utils.classes import is_combined
from fabric_compat.utils.overriding import is_stock

Init = Callable[..., None]
Adjustments = Mapping[str, Callable[[type], None]]

_FSDP_ORDER_OF_1_9 = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision", "process_group_backend"),
    *("timeout", "cpu_offload", "backward_prefetch", "mixed_precision", "activation_checkpointing"),
)


def accept_old_spellings(module: ModuleType) -> None:
    name = module.__name__.replace("pytorch_lightning", "lightning.pytorch").replace(
        "lightning_fabric", "lightning.fabric"
    )
    for table in (_ADJUSTMENTS, _FOR_SUBCLASSES):
        for cls, adjust in table.get(name, {}).items():
            adjust(vars(module)[cls])
    for cls, adjust in _IN_STANDALONE_FABRIC.get(module.__name__, {}).items():
        adjust(vars(module)[cls])


def _replace_init(init: Init) -> Callable[[type], None]:
    """Return an adjustment that routes a class's constructor to `init(original, instance, *arguments)`."""
    return lambda cls: patches.OLD_SIGNATURES.wrap(cls, "__init__", init)


def _respell_precision(precision: object) -> object:
    from fabric_compat.translate.flags import OLD_PRECISIONS

    return OLD_PRECISIONS.get(str(precision), precision)


def _init_mixed(stock: Init, self: object, precision: object, *args: object, **kwargs: object) -> None:
    stock(self, _respell_precision(precision), *args, **kwargs)


def _init_deepspeed(
    stock: Init, self: object, precision: object, amp_type: object = None, amp_level: object = None
) -> None:
    stock(self, _respell_precision(precision))
    vars(self).update(amp_type=amp_type, amp_level=amp_level)


def _init_fsdp_precision(stock: Init, self: object, precision: object, *args: object, **kwargs: object) -> None:
    device = kwargs.pop("device", None)
    if args and isinstance(args[0], str):
        device, args = args[0], args[1:]
    stock(self, _respell_precision(precision), *args, **kwargs)
    vars(self)["device"] = device


def _init_fsdp_strategy(stock: Init, self: object, *args: object, **kwargs: object) -> None:
    if choose_release().release.has_old_fabric and len(args) <= len(_FSDP_ORDER_OF_1_9):
        args, kwargs = (), dict(**dict(zip(_FSDP_ORDER_OF_1_9, args, strict=False)), **kwargs)
    checkpoint_io = kwargs.pop("checkpoint_io", None)
    stock(self, *args, **kwargs)
    vars(self)["_checkpoint_io"] = checkpoint_io


def _init_accelerator(stock: Init, self: object, *args: object, **kwargs: object) -> None:
    given = vars(legacy.Accelerator(*args, **kwargs))
    stock(self)
    vars(self).update({name: given[name] for name in ACCELERATOR_PARTS if name in given})


def _count_as_instances(cls: type, removed_class: type | None = None) -> None:
    """Keep `isinstance` true for the removed classes, and for the Fabric object that a Lite holds in their place."""

    def subclass_hook(asked: type, candidate: type) -> object:
        bases = candidate.__mro__
        is_held = any(
            base.__name__ == cls.__name__ and base.__module__.startswith("lightning.fabric.") for base in bases
        )
        return True if asked is cls and (removed_class in bases or is_held) else NotImplemented

    patches.OLD_SIGNATURES.set_attribute(cls, "__subclasshook__", classmethod(subclass_hook))


def _count_namesakes_as_instances(base: object, removed_class: type | None = None) -> None:
    """Keep `isinstance` true for `base` and its stock subclasses, given their namesakes from `lightning.fabric`."""

    def subclass_hook(asked: type, candidate: type) -> object:
        held = {cls.__name__ for cls in candidate.__mro__ if cls.__module__.startswith("lightning.fabric.")}
        is_namesake = is_stock(asked) and not is_combined(asked) and asked.__name__.removesuffix("Plugin") in held
        return True if is_namesake or (asked is base and removed_class in candidate.__mro__) else NotImplemented

    patches.OLD_SIGNATURES.set_attribute(base, "__subclasshook__", classmethod(subclass_hook))


def _standalone_precision(cls: type) -> None:
    """Replace the class, before any derives from it, by a subclass whose `ABCMeta` can answer `isinstance`."""
    if not cls.__subclasses__():
        abstract = ABCMeta(cls.__name__, (cls,), {"__module__": cls.__module__, "__doc__": cls.__doc__})
        _count_namesakes_as_instances(abstract)
        patches.OLD_SIGNATURES.set_attribute(sys.modules[cls.__module__], cls.__name__, abstract)


def _trainer_accelerator(cls: type) -> None:
    _replace_init(_init_accelerator)(cls)
    _count_namesakes_as_instances(cls, legacy.Accelerator)


_STRATEGIES = {
    "strategy": legacy.Strategy,
    "parallel": legacy.ParallelStrategy,
    "ddp": legacy.DDPStrategy,
    "single_device": legacy.SingleDeviceStrategy,
    "deepspeed": legacy.DeepSpeedStrategy,
}
_ENVIRONMENTS = ("Kubeflow", "Lightning", "LSF", "SLURM", "TorchElastic")
_IN_BOTH_PACKAGES: Mapping[str, Adjustments] = {
    "plugins.precision.amp": {"MixedPrecision": _replace_init(_init_mixed)},
    "plugins.precision.deepspeed": {"DeepSpeedPrecision": _replace_init(_init_deepspeed)},
    **{
        f"strategies.{name}": {removed_class.__name__: partial(_count_as_instances, removed_class=removed_class)}
        for name, removed_class in _STRATEGIES.items()
    },
}
_ADJUSTMENTS: Mapping[str, Adjustments] = {
    **{
        f"lightning.{package}.{module}": classes
        for package in ("fabric", "pytorch")
        for module, classes in _IN_BOTH_PACKAGES.items()
    },
    "lightning.pytorch.accelerators.accelerator": {"Accelerator": _trainer_accelerator},
    "lightning.fabric.plugins.precision.fsdp": {"FSDPPrecision": _replace_init(_init_fsdp_precision)},
    "lightning.fabric.strategies.fsdp": {"FSDPStrategy": _replace_init(_init_fsdp_strategy)},
    "lightning.fabric.plugins.environments.cluster_environment": {"ClusterEnvironment": accept_old_subclasses},
    "lightning.fabric.plugins.environments": {f"{name}Environment": offer_old_methods for name in _ENVIRONMENTS},
}
_FOR_SUBCLASSES: Mapping[str, Adjustments] = {
    "lightning.fabric.accelerators.accelerator": {
        "Accelerator": partial(complete_subclasses, complete=complete_accelerator)
    },
    "lightning.fabric.strategies.strategy": {"Strategy": partial(complete_subclasses, complete=complete_strategy)},
    "lightning.fabric.plugins.precision.amp": {"MixedPrecision": restore_autocast_hook},
}
# A `Lite` holds objects from `lightning.fabric`, and programs test them against the classes of this other copy.
_IN_STANDALONE_FABRIC: Mapping[str, Adjustments] = {
    "lightning_fabric.accelerators.accelerator": {"Accelerator": _count_namesakes_as_instances},
    "lightning_fabric.plugins.environments.cluster_environment": {"ClusterEnvironment": _count_namesakes_as_instances},
    "lightning_fabric.plugins.io.checkpoint_io": {"CheckpointIO": _count_namesakes_as_instances},
    "lightning_fabric.plugins.precision.precision": {"Precision": _standalone_precision},
    "lightning_fabric.strategies.dp": {"DataParallelStrategy": _count_as_instances},
    "lightning_fabric.strategies.fsdp": {"FSDPStrategy": _count_as_instances},
    "lightning_fabric.strategies.xla": {"XLAStrategy": _count_as_instances},
}
