"""Where an old dotted name goes, which depends on the target and on whether Lite or a Trainer uses it."""

from __future__ import annotations

from dataclasses import dataclass

import libcst as cst

from fabric_compat import legacy
from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.paths import LIGHTNING_METRICS, LITE_TO_FABRIC, old_modules
from fabric_compat.legacy.removed import REMOVED
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.migrate._rule import Context
from fabric_compat.migrate.analysis import names
from fabric_compat.migrate.analysis.names import FABRIC

_CODES = {"strategies": "FC201", "plugins": "FC202", "accelerators": "FC203"}
_IN_THE_TRAINER = ("DDPStrategy", "DeepSpeedStrategy", "SingleDeviceStrategy", "XLAStrategy", "MixedPrecision")
_COPY_IT = "Copy what you need of it from your old release."
_OUR_METRIC = "fabric_compat.metrics:Metric"
_STOCK_ACCURACY = "its namesake in `torchmetrics`, with `task=`, and call `reset` after each `compute`"
_STOCK_METRIC = "`torchmetrics.Metric`, which has no `compute_on_step`, and gives the ranks' lists rank by rank"


@dataclass(frozen=True)
class Move:
    path: str
    note: Note


@dataclass(frozen=True)
class ManualFix:
    """A name that cannot be moved automatically."""

    note: Note


def find_move(path: str, use: cst.CSTNode | None, context: Context) -> Move | ManualFix | None:
    """Return where the name goes, or `None` if it can stay as it is."""
    if context.target == "fabric" and (helper := _find_helper(path)):
        return Move(helper, Note("FC500", path, f"the helper `{helper.rpartition(':')[2]}`"))
    if path in REMOVED:
        return ManualFix(Note("FC501", path, REMOVED[path]))
    if path in old_modules():
        return None
    is_for_lite = context.facts.has_lite and not is_for_trainer(use, context)
    if context.target == "lite":
        return _to_lite(path, context) if is_for_lite or names.find_provided_target(path) else None
    if names.find_provided_target(path) == _OUR_METRIC:
        return ManualFix(Note("FC500", path, _STOCK_METRIC))
    if (names.find_provided_target(path) or "").startswith(f"{LIGHTNING_METRICS}:"):
        return ManualFix(Note("FC500", path, _STOCK_ACCURACY))
    record = names.find_removed_class(path)
    if record is not None and (is_for_lite or (names.find_provided_target(path) and names.is_in_fabric(path))):
        return _record_to_fabric(path, record, use, context)
    if record is not None and names.find_provided_target(path):
        return _record_to_trainer(path, record)
    is_old = names.find_provided_target(path) is not None or names.is_lite_class(path, context.release)
    if not (is_old or (is_for_lite and not path.startswith("fabric_compat"))):
        return (
            ManualFix(Note("FC501", path, "Plain Fabric has nothing like it."))
            if is_for_lite and path.count(".") and not path.endswith(".install")
            else None
        )
    target = names.find_fabric_target(path) if is_for_lite or _is_ours(path) else names.find_provided_target(path)
    if target is None:
        return ManualFix(Note("FC501", path, _COPY_IT))
    return _move("FC100" if names.is_lite_class(path, context.release) else "FC500", path, target.replace(":", "."))


def _find_helper(path: str) -> str | None:
    """Return `":name"` for a helper that takes the place of a removed name, or `"module:name"` for code to copy."""
    if path.endswith(".TestTubeLogger"):
        return ":TestTubeLogger"
    if path.endswith(".utilities.cloud_io.load"):
        return ":load_any_checkpoint"
    target = names.find_provided_target(path) or ""
    return target if target.endswith(":flatten_dict") else None


def is_for_trainer(use: cst.CSTNode | None, context: Context) -> bool:
    return use is not None and context.source.parents[use] in context.facts.trainer_objects


def _is_ours(path: str) -> bool:
    return (names.find_provided_target(path) or "").startswith("fabric_compat.")


def _move(code: str, old: str, new: str) -> Move | None:
    return None if old == new else Move(new, Note(code, old, f"`{new}`"))


def _record_to_fabric(
    path: str, record: type[RemovedClass], use: cst.CSTNode | None, context: Context
) -> Move | ManualFix | None:
    found, name = names.find_fabric_class(record), path.rpartition(".")[2]
    if found is None:
        return ManualFix(Note("FC501", path, f"It was a Trainer feature. Choose a class from `{FABRIC}`."))
    package, new = found
    if names.is_in_fabric(path) and name == new:
        return _move("FC500", path, f"{FABRIC}.{package}.{new}") if not path.startswith(FABRIC) else None
    parent = None if use is None else context.source.parents[use]
    is_base = parent is not None and isinstance(context.source.parents.get(parent), cst.ClassDef)
    is_tested = isinstance(parent, cst.Arg) and issubclass(record, (legacy.DDPSpawnStrategy, legacy.DDPShardedStrategy))
    if is_base or is_tested:
        advice = f"`{new}` from `{FABRIC}.{package}`, and compare its arguments and methods with what you rely on"
        return ManualFix(Note(_CODES[package], path, advice))
    return _move(_CODES[package], path, f"{FABRIC}.{package}.{new}")


def _record_to_trainer(path: str, record: type[RemovedClass]) -> Move | ManualFix | None:
    package, new = names.find_fabric_class(record) or ("", "")
    if package != "accelerators" and new not in _IN_THE_TRAINER:
        return ManualFix(Note("FC501", path, "The Trainer has no such class now."))
    return _move("FC500", path, f"{names.find_trainer_package(path)}.{package}.{new}")


def _to_lite(path: str, context: Context) -> Move | ManualFix | None:
    if path.startswith("fabric_compat"):
        return None
    if names.is_lite_class(path, context.release):
        return _move("FC100", path, f"fabric_compat.{'Lite' if names.is_named_fabric(path) else 'LightningLite'}")
    record, target = names.find_removed_class(path), names.find_provided_target(path)
    is_native = names.is_in_fabric(path) and target is not None and not _is_ours(path) and "Precision" not in path
    if (
        record is not None
        and not is_native
        and (target or not path.endswith(("Strategy", "Accelerator")) or not names.is_in_fabric(path))
    ):
        return _move("FC500", path, f"fabric_compat.legacy.{record.__name__}")
    if path.startswith("lightning_fabric.wrappers."):  # Ours inherit from those of the other copy.
        return _move("FC500", path, path.replace("lightning_fabric", FABRIC))
    if target is None or needs_install(path):
        return None
    new = names.find_fabric_target(path) if _is_ours(path) or path.startswith(tuple(LITE_TO_FABRIC)) else target
    return _move("FC500", path, (new or target).replace(":", "."))


def needs_install(path: str) -> bool:
    """Whether only `fabric_compat.install()` provides it, because it has no public name in our package."""
    is_public = "._old_classes:" in (target := names.find_provided_target(path) or "") or ".legacy:" in target
    return _is_ours(path) and not (is_public or target == _OUR_METRIC) and not names.is_seed_everything(path)
