"""A `training_step` that takes `optimizer_idx` becomes manual optimization, with the helper `SeveralOptimizers`."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rename_node, rule
from fabric_compat.migrate.analysis.roles import find_method, find_role, list_family, list_methods, list_own_lineage
from fabric_compat.migrate.analysis.values import Defined
from fabric_compat.migrate.editing.calls import last_name
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.editing.functions import (
    has_decorator,
    list_parameters,
    reads_name,
    with_decorator,
    with_first_lines,
    with_parameters,
)
from fabric_compat.migrate.rules._ported import use_helper

_STEP, _LOSS, _INDEX = "training_step", "optimizer_loss", "optimizer_idx"
_MANUAL = re.compile(r"automatic_optimization\s*(:\s*bool\s*)?=\s*False|def automatic_optimization")


def _takes_index(cls: cst.ClassDef, context: Context) -> bool:
    step = find_method(cls, _STEP, context)
    return step is not None and any(parameter.name.value == _INDEX for parameter in list_parameters(step))


def _is_manual(cls: cst.ClassDef, context: Context) -> bool:
    """Return whether the class steps its optimizers itself, which until 1.2 a flag of the Trainer could say."""
    texts = (context.program.source_of(base).code(base) for base in list_own_lineage(cls, context))
    return any(_MANUAL.search(text) or "manual_backward(" in text for text in texts)


def _find_root(cls: cst.ClassDef | None, context: Context) -> cst.ClassDef | None:
    """Return the furthest base whose step takes the index. The class may be that base, or have none."""
    if cls is None or find_role(cls, context) != "module" or _is_manual(cls, context):
        return None
    return next((base for base in reversed(list_own_lineage(cls, context)) if _takes_index(base, context)), None)


def _is_ported(cls: cst.ClassDef, context: Context) -> bool:
    names = (base if isinstance(base, str) else base.name.value for base in context.program.classes.lineage(cls))
    return any(name.endswith("SeveralOptimizers") for name in names)


def _is_only_for_lite(context: Context) -> bool:
    return context.facts.has_lite and not (context.facts.has_old_trainer or context.facts.trainer_calls)


@rule(cst.FunctionDef, "configure_optimizers", programs="trainer")
def own_manual_optimization(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    cls, release, mentions = context.program.classes.owner(function), context.release, context.facts.mentions
    if cls is None or find_role(cls, context) != "module" or not _is_manual(cls, context):
        return
    if release.steps_schedulers_of_manual_optimization and mentions("lr_scheduler"):
        yield context.finding(function.name, "FC566", "the Trainer stepped its schedulers. Step them yourself")
    elif release.counts_batches_as_steps and mentions("max_steps|every_n_train_steps"):
        advice = "`max_steps` and `every_n_train_steps` counted batches. Multiply them by the steps in a batch"
        yield context.finding(function.name, "FC566", advice)


@rule(cst.FunctionDef, _STEP, programs="any")
def training_step(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    cls = context.program.classes.owner(function)
    if cls is None or find_role(cls, context) != "module" or _is_only_for_lite(context):
        return
    root = _find_root(cls, context)
    if root is None and _takes_index(cls, context):
        lines = [f"{_INDEX} = 0"] * reads_name(function, _INDEX)

        def drop_index(new: cst.FunctionDef) -> cst.FunctionDef:
            kept = [parameter for parameter in list_parameters(new) if parameter.name.value != _INDEX]
            return with_first_lines(with_parameters(new, kept), lines)

        yield context.finding(function.name, "FC563", f"no `{_INDEX}`", change_node(function, drop_index))
    elif root is not None and not context.facts.has_old_trainer:
        yield context.finding(function.name, "FC567", "manual optimization, which `migrate --lightning` writes for you")
    elif root is not None or (_is_ported(cls, context) and context.facts.has_old_trainer):

        def fix(editor: Editor) -> None:
            editor.rename(function.name, _LOSS)
            if root is cls and not _is_ported(cls, context):
                mixin = cst.Arg(cst.Name(use_helper("SeveralOptimizers", cls, context, editor)))
                editor.change(cls, lambda new: new.with_changes(bases=[mixin, *new.bases]))

        yield context.finding(function.name, "FC567", f"`{_LOSS}` and the helper `SeveralOptimizers`", fix)
        if root is cls:
            yield from _report_hidden_methods(cls, context)


def _report_hidden_methods(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    if list_methods(list_family(cls, context), "on_before_optimizer_step", context):
        advice = "a last line in `on_before_optimizer_step` that calls the helper's method of that name, which clips"
        yield context.finding(cls.name, "FC567", advice)
    if context.facts.mentions(r"(?i)deepspeed|fsdp"):
        yield context.finding(cls.name, "FC567", "one optimizer under DeepSpeed or FSDP")


@rule(cst.Attribute, _STEP, programs="trainer")
def calls_of_the_step(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    methods = [value.node for value in context.values(node) if isinstance(value, Defined)]
    owners = [context.program.classes.owner(method) for method in methods if isinstance(method, cst.FunctionDef)]
    is_renamed = [_find_root(owner, context) is not None for owner in owners]
    if is_renamed and all(is_renamed):
        yield context.finding(node, "FC567", f"`{_LOSS}`", rename_node(node.attr, _LOSS))
    elif any(is_renamed):
        yield context.finding(node, "FC567", f"`{_LOSS}` for the models with several optimizers")
    elif last_name(node.value) == "super" and _find_root(context.source.enclosing(node, cst.ClassDef), context):
        yield context.finding(node, "FC567", "the name of the base class in place of `super()`")


@rule(cst.FunctionDef, "configure_optimizers", programs="trainer")
def optimizer_settings(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    cls = context.program.classes.owner(function)
    users = context.program.classes.list_subclasses(cls) if cls else []
    if has_decorator(function, "keep_optimizer_settings") or not any(_find_root(user, context) for user in users):
        return
    if context.facts.mentions(r"[\"'](frequency|monitor)[\"']\s*[:\]]|\b(frequency|monitor)=|ReduceLROnPlateau"):

        def fix(editor: Editor) -> None:
            helper = use_helper("keep_optimizer_settings", function, context, editor)
            editor.change(function, lambda new: with_decorator(new, helper))

        yield context.finding(function.name, "FC567", "the helper `keep_optimizer_settings`", fix)
