"""Casts at precision 32, and what mixed precision no longer allows."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rule
from fabric_compat.migrate.analysis.floats import find_cast
from fabric_compat.migrate.analysis.values import Defined, External, LiteMember
from fabric_compat.migrate.editing.calls import (
    last_name,
    receiver,
    with_arguments,
    with_keywords,
)
from fabric_compat.migrate.editing.editor import Editor


def _precisions(context: Context) -> set[str]:
    return {job.precision for job in context.facts.jobs}


@rule(cst.Call)
def casts_at_full_precision(call: cst.Call, context: Context) -> Iterator[Finding]:
    found = context.facts.constructions.get(call)
    if found is None or find_cast(found, context) != "always":  # Otherwise `fabric_flags` adds the plugin.
        return

    def add(new: cst.Call, helper: str) -> cst.Call:
        if new.args and isinstance(inner := new.args[-1].value, cst.Call) and new.args[-1].star:
            return new.deep_replace(inner, add(inner, helper))
        return with_keywords(
            new,
            {index: None for index, arg in enumerate(new.args) if last_name(arg.keyword) == "plugins"},
            {"plugins": f"{helper}()"},
        )

    def fix(editor: Editor) -> None:
        helper = editor.helper("CastToFloat32", call)
        editor.change(call, lambda new: add(new, helper))

    yield context.finding(call, "FC530", "the helper `CastToFloat32` as a plugin", fix)


@rule(cst.Call, "backward", "grad")
def plain_backward(call: cst.Call, context: Context) -> Iterator[Finding]:
    name, owner = last_name(call.func), receiver(call)
    mixed = {precision for precision in _precisions(context) if precision.endswith("mixed")}
    if name not in ("backward", "grad") or not mixed or not context.release.allows_plain_backward:
        return
    if context.paths(call.func) in (["torch.autograd.grad"], ["torch.autograd.backward"]):
        function = context.source.enclosing(call, cst.FunctionDef)
        if function is not None and function.name.value == "backward":
            return  # That of an autograd function, which runs inside Fabric's own `backward`.
        yield context.finding(call, "FC531", "`model.module` for that forward pass, inside `autocast()`")
    elif (
        name == "backward"
        and owner
        and not any(isinstance(value, (LiteMember, Defined, External)) for value in context.values(call.func))
    ):
        # With a scaler, Fabric's `backward` would scale a loss that was not scaled before, or scale it twice.
        lite = context.find_lite_name(call) if mixed == {"bf16-mixed"} else None

        def through_lite(new: cst.Call) -> cst.Call:
            loss = cst.ensure_type(new.func, cst.Attribute).value.with_changes(lpar=(), rpar=())
            return with_arguments(new, [cst.Arg(loss), *new.args]).with_changes(
                func=cst.parse_expression(f"{lite}.backward")
            )

        if not (context.values(owner) and all(map(context.program.is_lite, context.values(owner)))) and not re.search(
            "(?i)lite|fabric", last_name(owner)
        ):
            advice = "Fabric's `backward(loss)`" + ("" if lite else ", and its scaler in place of your own")
            yield context.finding(call, "FC531", advice, (change_node(call, through_lite)) if lite else None)


@rule(cst.Call, "clip_grad_norm_", "clip_grad_value_", "unscale_")
def clipping(call: cst.Call, context: Context) -> Iterator[Finding]:
    if "16-mixed" not in _precisions(context):
        return
    if last_name(call.func) in ("clip_grad_norm_", "clip_grad_value_"):
        yield context.finding(call, "FC532", "`clip_gradients(model, optimizer, ...)`, which unscales first")
    elif last_name(call.func) == "unscale_" and any(context.wrapped(arg.value, "optimizer") for arg in call.args):
        yield context.finding(call, "FC405", "`clip_gradients(model, optimizer, max_norm=...)`")


@rule(cst.Decorator)
def autocast_as_decorator(decorator: cst.Decorator, context: Context) -> Iterator[Finding]:
    call = decorator.decorator
    if (
        isinstance(call, cst.Call)
        and context.is_member(call.func, "autocast")
        and any(precision.endswith("true") for precision in _precisions(context))
    ):
        yield context.finding(call, "FC533", "a `with` block inside the function")
