"""The arguments of strategy and precision objects. Their classes are renamed with the imports."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat import legacy
from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.migrate._rule import Context, Finding, rewrite_keywords, rule
from fabric_compat.migrate.analysis.arguments import Opaque, build_removed_object, match_parameters
from fabric_compat.migrate.analysis.names import (
    SAME_AS,
    find_fabric_class,
    find_provided_target,
    find_removed_class,
    is_in_fabric,
)
from fabric_compat.migrate.editing.calls import NOT_LITERAL, last_name, literal
from fabric_compat.translate.precisions import precision_to_spec
from fabric_compat.translate.spec import ObjectSpec, format_source
from fabric_compat.translate.strategies import strategy_to_spec

_RENAMED = {"precision_plugin": "precision"}
# They stay whatever the translation knows of them. An object among them has a rewrite of its own.
_PARTS = ("accelerator", "precision", "parallel_devices", "device")


@rule(cst.Call, *legacy.__all__, *SAME_AS, programs="any")
def objects(call: cst.Call, context: Context) -> Iterator[Finding]:
    path = next((path for path in context.paths(call.func) if find_removed_class(path)), None)
    if path is None or (cls := find_removed_class(path)) is None or find_fabric_class(cls) is None:
        return
    is_for_lite = context.facts.has_lite and call not in context.facts.trainer_objects
    if not (is_for_lite or find_provided_target(path)):
        return
    try:
        yield from _rewritten(call, cls, context, is_for_trainer=not (is_for_lite or is_in_fabric(path)))
    except (TypeError, ValueError) as error:
        yield context.finding(call, "FC505", f"{str(error).rstrip('.')}.")


def _rewritten(call: cst.Call, cls: type[RemovedClass], context: Context, *, is_for_trainer: bool) -> Iterator[Finding]:
    if issubclass(cls, legacy.Accelerator):
        if call.args:
            raise TypeError("pass what it holds as `plugins=` and `strategy=`")
        return
    is_strategy = issubclass(cls, legacy.Strategy)
    record = build_removed_object(call, cls, context.program)
    recipe = strategy_to_spec(record) if is_strategy else precision_to_spec(record)
    yield from (
        Finding(call, (note,)) for note in recipe.notes if note.code in ("FC204", "FC205") and not is_for_trainer
    )
    if any(arg.star for arg in call.args) and recipe.name != "DDPStrategy":
        yield context.finding(call, "FC505", "compare the arguments behind the `**` with those of Fabric's class.")
    names: dict[int, str | None] = {}
    values = {name: format_source(value) for name, value in recipe.arguments.items() if _is_plain(value)}
    for index, old in match_parameters(call, cls, context.program).items():
        new, value = (old if is_for_trainer else _RENAMED.get(old, old)), literal(call.args[index].value)
        is_kept = new in recipe.arguments or (value is not None and ((is_strategy and new in _PARTS) or is_for_trainer))
        if value is NOT_LITERAL and recipe.name == "SingleDeviceXLAStrategy" and new == "device":
            raise TypeError("its core is only known at run time, and cores now count from 0")
        is_same = value is NOT_LITERAL or value == recipe.arguments.get(new)
        if is_kept and is_same:
            values.pop(new, None)
        is_in_place = is_kept and is_same and (last_name(call.args[index].keyword) == new or not is_strategy)
        if not (is_in_place and (call.args[index].keyword or not names)):
            names[index] = new if is_kept else None
    if names or values:
        note = Note("FC201" if is_strategy else "FC202", context.snippet(call), f"`{recipe}`")
        yield Finding(call, (note,), rewrite_keywords(call, names, values))


def _is_plain(value: object) -> bool:
    return value is not None and not isinstance(value, (Opaque, ObjectSpec))
