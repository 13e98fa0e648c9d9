"""Casts at precision 32, and what mixed precision no longer allows."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rule
from fabric_compat.migrate.analysis.values import Defined, External, Instance, LiteMember
from fabric_compat.migrate.editing.calls import (
    arguments,
    last_name,
    literal,
    receiver,
    walk,
    with_arguments,
    with_keywords,
)
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.editing.helpers import FLOAT32

_OTHER_FLOATS = (
    r"\.(double|half|bfloat16)\(\)|\btorch\.(double|half|float64|b?float16)\b|(amp|torch)\.autocast\(|import autocast"
)
_MAKE_PYTHON_FLOATS = ("builtins.float", "random.gauss", "random.random", "random.uniform")
_MAKE_FLOAT64 = ("numpy", "pandas", "scipy", "sklearn", "h5py")
# Calls whose result is not float64, whatever goes in.
_CONVERSIONS = (
    *("astype", "float", "float32", "int", "len", "long", "range", "type", "FloatTensor", "LongTensor", "Tensor"),
    *("arange", "argmax", "argmin", "argsort", "permutation", "randint"),
)


def _precisions(context: Context) -> set[str]:
    return {job.precision for job in context.facts.jobs}


@rule(cst.Call)
def casts_at_full_precision(call: cst.Call, context: Context) -> Iterator[Finding]:
    found = context.facts.constructions.get(call)
    if (
        found is None
        or not context.release.casts_at_full_precision
        or (context.source.module, FLOAT32.name) in context.source.bindings
    ):
        return
    jobs = context.facts.jobs_of(found)
    if all(job.precision != "32-true" for job in jobs) or not _has_other_floats(context):
        return
    plugins = found.given.get("plugins")
    is_plain = all(job.precision == "32-true" and job.engine is None for job in jobs)
    is_plain = is_plain and (plugins is None or literal(plugins) is None) and not any(arg.star for arg in call.args)

    def add(new: cst.Call, helper: str) -> cst.Call:
        if new.args and isinstance(inner := new.args[-1].value, cst.Call) and new.args[-1].star:
            return new.deep_replace(inner, add(inner, helper))
        return with_keywords(
            new,
            {index: None for index, arg in enumerate(new.args) if last_name(arg.keyword) == "plugins"},
            {"plugins": f"{helper}()"},
        )

    def fix(editor: Editor) -> None:
        helper = editor.helper(FLOAT32, call)
        editor.change(call, lambda new: add(new, helper))

    advice = f"`plugins={FLOAT32.name}()`, a helper in this file" if is_plain else "`.float()` on floats of other types"
    yield context.finding(call, "FC530", advice, fix if is_plain else None)


def _has_other_floats(context: Context) -> bool:
    """Whether the program shows any sign of floats that are not float32 on their way into or out of a model."""
    program = context.program
    calls = [call for group in program.calls.values() for call in group]
    inputs = [arg.value for call in calls if context.wrapped(call.func, "model") for arg in call.args]
    datasets = [
        found for call in context.facts.calls("DataLoader") if (found := arguments(call, ["dataset"]).get("dataset"))
    ]
    return (
        context.facts.mentions(_OTHER_FLOATS)
        or _has_float64(inputs + datasets, context)
        or _has_python_floats(datasets, context)
    )


def _has_python_floats(datasets: list[cst.BaseExpression], context: Context) -> bool:
    """Return whether a dataset may yield Python floats, which a loader collates to float64."""
    pending, seen = list[cst.CSTNode](datasets), set()
    while pending:
        if (node := pending.pop()) in seen or node not in context.program.nodes:
            continue
        seen.add(node)
        paths = context.paths(node.func) if isinstance(node, cst.Call) else []
        is_item = isinstance(node, cst.Float) and isinstance(context.program.parent_of(node), cst.Element)
        if is_item or any(path in _MAKE_PYTHON_FLOATS for path in paths):
            return True
        if not any(path.startswith(("torch.", "numpy.")) and ".data." not in path for path in paths):
            pending += _origins(node, context)
    return False


def _has_float64(nodes: list[cst.CSTNode] | list[cst.BaseExpression], context: Context) -> bool:
    """Search the code that the values come from for a call into NumPy whose result is not converted."""
    program, pending, seen = context.program, list[cst.CSTNode](nodes), set()
    while pending:
        if (node := pending.pop()) in seen or node not in program.nodes:
            continue
        seen.add(node)
        if isinstance(node, cst.Call) and (
            last_name(node) in _CONVERSIONS or any(last_name(arg.keyword) == "dtype" for arg in node.args)
        ):
            continue
        if isinstance(node, cst.Name) and any(path.startswith(_MAKE_FLOAT64) for path in context.paths(node)):
            return True
        pending += _origins(node, context)
    return False


def _origins(node: cst.CSTNode, context: Context) -> Iterator[cst.CSTNode]:
    program, source = context.program, context.program.source_of(node)
    if isinstance(node, cst.Subscript):
        yield node.value
    elif isinstance(node, cst.Attribute):
        yield node.value
        yield from (_assigned(store, context) for store in program.stores.get(node.attr.value, ()))
    elif isinstance(node, cst.Name):
        for site in (binding.site for binding in source.reaching(node, node.value)):
            if isinstance(site, cst.Name):
                yield _assigned(site, context)
            elif isinstance(site, cst.Param):
                yield from program.arguments_for(site)
    elif isinstance(node, cst.Arg):
        yield node.value
    elif not isinstance(node, (cst.FunctionDef, cst.ClassDef)):
        yield from node.children
    if isinstance(node, cst.Call) and not context.wrapped(node.func, "model"):
        methods = [
            member
            for value in context.values(node)
            if isinstance(value, Instance)
            for name in ("__getitem__", "__iter__")
            for member in program.member(value, name)
        ]
        for function in (callee.node for callee in (*program.callees(node), *methods) if isinstance(callee, Defined)):
            yield from (
                child.value for child in walk(function) if isinstance(child, (cst.Return, cst.Yield)) and child.value
            )


def _assigned(target: cst.CSTNode, context: Context) -> cst.CSTNode:
    kinds = (cst.Assign, cst.AnnAssign, cst.For, cst.CompFor, cst.WithItem, cst.NamedExpr)
    holder = next(
        (ancestor for ancestor in context.program.source_of(target).ancestors(target) if isinstance(ancestor, kinds)),
        target,
    )
    return getattr(holder, "iter", None) or getattr(holder, "item", None) or getattr(holder, "value", None) or target


@rule(cst.Call)
def plain_backward(call: cst.Call, context: Context) -> Iterator[Finding]:
    name, owner = last_name(call.func), receiver(call)
    mixed = {precision for precision in _precisions(context) if precision.endswith("mixed")}
    if name not in ("backward", "grad") or not mixed or not context.release.allows_plain_backward:
        return
    if context.paths(call.func) in (["torch.autograd.grad"], ["torch.autograd.backward"]):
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


@rule(cst.Call)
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


@rule(cst.Call)
def bare_cuda(call: cst.Call, context: Context) -> Iterator[Finding]:
    if last_name(call.func) == "cuda" and receiver(call) is not None:
        yield context.finding(call.func, "FC534", "`to_device(...)` or `.to(fabric.device)`")
