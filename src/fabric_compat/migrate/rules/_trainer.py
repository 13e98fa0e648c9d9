"""The Trainer's device, strategy and precision flags. Its other removed arguments and hooks are only reported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from fabric_compat import legacy
from fabric_compat.config.releases import DEFAULT, RELEASES
from fabric_compat.config.trainer_names import REMOVED_ARGUMENTS, REMOVED_HOOKS
from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate._rule import Context, Finding, rewrite_keywords, rule
from fabric_compat.migrate.analysis.names import find_provided_target, find_removed_class, find_trainer_package
from fabric_compat.migrate.analysis.values import CallResult
from fabric_compat.migrate.editing.calls import NOT_LITERAL, arguments, is_starred, last_name, literal, positions
from fabric_compat.migrate.editing.flags import BECOME_DEVICES, compute_keyword_changes
from fabric_compat.translate.flags import OLD_STRATEGIES, STRATEGIES
from fabric_compat.translate.result import LegacyArguments, Translation
from fabric_compat.translate.spec import format_keywords, quote_keywords
from fabric_compat.translate.steps import translate_arguments

_FLAGS = ("accelerator", "strategy", "devices", "num_nodes", "precision")
_SEARCHED = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
_SEARCHING = "{}_find_unused_parameters_true"
_DDP_CLASSES = (legacy.DDPStrategy, legacy.DDPSpawnStrategy, legacy.DDPPlugin, legacy.DDPSpawnPlugin)
_ONLY_AT_RUN_TIME = (
    "its flags are only known at run time. Give it `accelerator`, `devices` and `strategy` as `fabric-compat explain` "
    f'shows, and write "ddp" as "{_SEARCHING.format("ddp")}".'
)
# Lite's translation, without the faults that only Lite had.
_RELEASE = replace(RELEASES["1.8"], dropped_devices_beside_no_gpus=False, dropped_precision_beside_strategy=False)


def _is_old_code(context: Context) -> bool:
    """`Trainer(strategy="ddp")` is valid in both generations, and is left alone without a sign of the old one."""
    if context.release is not DEFAULT:
        return context.release.works_before_run
    imported = (binding.imported or "" for group in context.source.bindings.values() for binding in group)
    calls = (call for call in context.source.all(cst.Call) if context.facts.is_trainer_call(call))
    keywords = {last_name(arg.keyword) for call in calls for arg in call.args}
    has_old_import = any(find_trainer_package(path) and find_provided_target(path) for path in imported)
    return context.facts.has_lite or has_old_import or not keywords.isdisjoint((*BECOME_DEVICES, *REMOVED_ARGUMENTS))


@rule(cst.Call, needs_lite=False)
def trainer(call: cst.Call, context: Context) -> Iterator[Finding]:
    if any(".Trainer." in path and path.endswith("_argparse_args") for path in context.paths(call.func)):
        yield context.finding(call.func, "FC560", "`LightningCLI`, or your own arguments")
    if not context.facts.is_trainer_call(call):
        return
    for argument in call.args:
        if (name := last_name(argument.keyword)) in REMOVED_ARGUMENTS:
            yield context.finding(argument, "FC560", REMOVED_ARGUMENTS[name], old=f"{name}=")
    if _is_old_code(context):
        try:
            yield from _flags(call, context)
        except (TypeError, ValueError, RuntimeError) as error:
            yield context.finding(call.func, "FC505", str(error))
        yield from _strategy_objects(call, context)


def _flags(call: cst.Call, context: Context) -> Iterator[Finding]:
    given = arguments(call)
    old = {name: literal(given[name]) for name in (*_FLAGS, *BECOME_DEVICES) if name in given}
    is_object = "strategy" in given and all(
        isinstance(value, CallResult) for value in context.values(given["strategy"])
    )
    # The Trainer still has the names that say how it searches for unused parameters.
    keeps_strategy = (
        is_object or "_find_unused_parameters_" in str(old.get("strategy")) or _has_strategy_plugin(call, context)
    )
    unknown = {name for name, value in old.items() if value is NOT_LITERAL}
    harmless = {"precision", *["strategy"] * is_object, *["devices", "num_nodes"] * bool(old.get("strategy"))}
    if is_starred(call) or unknown - harmless:
        raise ValueError(_ONLY_AT_RUN_TIME)
    translation = _translated({name: old[name] for name in old.keys() - unknown}, keeps_strategy)
    new = {name: getattr(translation.arguments, name) for name in _FLAGS if name not in unknown}
    notes = [note for note in translation.notes if note.code != "FC111"]
    strategy = new.pop("strategy", None)
    if not keeps_strategy:
        if not isinstance(strategy, str):
            raise ValueError('its strategy needed FairScale. Use `strategy="fsdp"`.')
        if old.get("strategy") == "dp" or strategy == "dp":
            raise ValueError('the Trainer has no "dp" now. Use `strategy="ddp"`, where the batch size is per device.')
        name = "ddp" if strategy == "auto" and translation.arguments.num_nodes > 1 else strategy
        new["strategy"] = _SEARCHING.format(name) if name in _SEARCHED else name
        if name in _SEARCHED:
            notes.append(
                Note("FC562", format_keywords(strategy=old.get("strategy")), quote_keywords(strategy=new["strategy"]))
            )
        elif len(notes) < len(translation.notes):
            advice = f"{quote_keywords(strategy=_SEARCHING.format('ddp_spawn'))} on several GPUs"
            yield context.finding(call.func, "FC562", advice, old="strategy=None")
    keywords = compute_keyword_changes(positions(call, ()), old, new)
    if keywords.change_something:
        notes = notes or [Note("FC502", context.snippet(call), "`devices`, and no `None`")]
        yield Finding(call, tuple(notes), rewrite_keywords(call, keywords.names, keywords.values))


def _translated(flags: dict[str, object], keeps_strategy: bool) -> Translation:
    if "num_processes" in flags:
        flags.setdefault("devices", flags.pop("num_processes"))
    if flags.get("accelerator") in STRATEGIES and flags["accelerator"] != "auto":
        flags["strategy"] = flags.pop("accelerator")
    return translate_arguments(
        LegacyArguments().change(**flags | ({"strategy": "ddp"} if keeps_strategy else {})), _RELEASE
    )


def _has_strategy_plugin(call: cst.Call, context: Context) -> bool:
    if (node := arguments(call).get("plugins")) is None:
        return False
    classes = (
        find_removed_class(value.path) for value in context.facts.flattened(node) if isinstance(value, CallResult)
    )
    is_named = literal(node) in (*STRATEGIES, *OLD_STRATEGIES)
    return is_named or any(cls and issubclass(cls, legacy.Strategy) for cls in classes)


def _strategy_objects(call: cst.Call, context: Context) -> Iterator[Finding]:
    given, advice = arguments(call), "`find_unused_parameters=True`"
    if _has_strategy_plugin(call, context):
        yield context.finding(given["plugins"], "FC105", "`strategy=`")
    values = (
        value for name in ("strategy", "plugins") if name in given for value in context.facts.flattened(given[name])
    )
    for made in (
        value.call
        for value in values
        if isinstance(value, CallResult) and find_removed_class(value.path) in _DDP_CLASSES
    ):
        if made is None or "find_unused_parameters" in arguments(made):
            continue
        if context.program.source_of(made) is context.source and not is_starred(made):
            yield context.finding(made, "FC562", advice, rewrite_keywords(made, {}, {"find_unused_parameters": "True"}))
        else:
            yield context.finding(call.func, "FC562", advice, old=last_name(made))


@rule(cst.FunctionDef, needs_lite=False)
def hooks(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    name, cls = function.name.value, context.program.classes.owner(function)
    bases = context.program.classes.outside_bases(cls) if cls is not None and name in REMOVED_HOOKS else []
    if any("lightning" in base.partition(".")[0] and base.endswith(("Module", "Callback")) for base in bases):
        yield context.finding(function.name, "FC561", REMOVED_HOOKS[name])
