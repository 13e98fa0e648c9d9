"""Where the classes and functions that users' pickles name are today.

A pickle stores a module path and a name. Each old module below still exists as a stub that looks its names up here,
so that plain `torch.load` works too. `tests/compat` opens a sample of each. No code of ours imports a stub.
"""

from __future__ import annotations

from importlib import import_module

_PREFIX = "fabric_compat."
# Old module: the module that has its names.
_MODULES = {
    "_settings": "config.settings",
    "checkpoint._payload": "checkpoint.store.payload",
    "checkpoint._series": "checkpoint.store.directory",
    "checkpoint._storage": "checkpoint.store.storage",
    "distribution._datasets": "data.datasets",
    "distribution._optimizers": "distribution.dtensor.optimizers",
    "distribution._report": "distribution.planning.report",
    "distribution._strategy": "distribution.dtensor.strategy",
    "engines._clusters": "launch.clusters",
    "engines._copies": "utils.classes",
    "engines._fsdp": "strategies.fsdp",
    "engines._private": "internals.fabric",
    "engines._seeding": "bridges.lightning.seeding",
    "engines._sharded": "strategies.ddp_sharded",
    "engines._xla": "strategies.xla",
    "engines.zero._strategy": "strategies.deepspeed.strategy",
    "legacy._accelerators": "legacy.accelerators",
    "legacy._strategies": "legacy.strategies",
    "lite._errors": "diagnostics.errors",
    "lite._held": "lite._state",
    "lite._io": "serialization.checkpoint_io",
    "lite._loading": "serialization.loading",
    "lite._samplers": "data.samplers",
    "metrics._passes": "data.iterations",
    "metrics._synced": "metrics.synced",
    "releases": "config.releases",
    "runner._install": "runner.installing",
    "runner._old_helpers": "bridges.lightning.old_helpers",
    "translate._notes": "diagnostics.notes",
    "translate._recipe": "translate.spec",
    "translate._result": "translate.result",
    "weights._fusion": "weights.planning.fusion",
}
# The exceptions: names that have changed, or that are in another module than their neighbours.
_NAMES = {
    "_settings.Switches": "config.settings.SpeedOptions",
    "checkpoint._payload.Staging": "checkpoint.store.staging.Staging",
    "checkpoint._series.Series": "checkpoint.store.directory.CheckpointDirectory",
    "distribution._datasets.DatasetPart": "data.datasets.DatasetShard",
    "distribution._datasets.StreamPart": "data.datasets.IterableDatasetShard",
    "engines._private.HeldFabric": "internals.fabric.InnerFabric",
    "engines._xla.XLAAccelerator": "accelerators.xla.XLAAccelerator",
    "engines._xla.XLAPrecision": "accelerators.xla.XLAPrecision",
    "lite._held.Held": "lite._state.LiteState",
    "lite._io._OurFiles": "serialization.checkpoint_io._SafeCheckpointIO",
    "translate._recipe.Recipe": "translate.spec.ObjectSpec",
}
MOVED_MODULES = frozenset(_PREFIX + module for module in _MODULES)


def find_moved(module: str, name: str) -> object:
    """Return the object that a pickle means by `name` in one of the `MOVED_MODULES`."""
    if name.startswith("__"):  # `inspect` and the import system probe every module for such names.
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    old_module = module.removeprefix(_PREFIX)
    home, _, new_name = _NAMES.get(f"{old_module}.{name}", f"{_MODULES[old_module]}.{name}").rpartition(".")
    return getattr(import_module(_PREFIX + home), new_name)
