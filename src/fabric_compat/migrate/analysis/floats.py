"""Decide whether a program relied on Lite's casts to float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import libcst as cst

from fabric_compat.migrate._rule import Context
from fabric_compat.migrate.analysis.arguments import Construction
from fabric_compat.migrate.analysis.values import Defined, Instance
from fabric_compat.migrate.editing.calls import arguments, is_starred, last_name, literal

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


def find_cast(found: Construction, context: Context) -> Literal["always", "at run time"] | None:
    """Return whether the constructor needs the plugin that casts, which may depend on flags known at run time."""
    jobs, plugins = context.facts.jobs_of(found), found.given.get("plugins")
    is_done = any("CastToFloat32" in context.source.code(arg) for arg in found.call.args)
    if is_done or not context.release.casts_at_full_precision or all(job.precision != "32-true" for job in jobs):
        return None
    if not context.facts.remember(_has_other_floats, lambda: _has_other_floats(context)):
        return None
    is_plain = all(job.precision == "32-true" and job.engine is None for job in jobs) and not is_starred(found.call)
    return "always" if is_plain and (plugins is None or literal(plugins) is None) else "at run time"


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
        yield from source.list_children(node)
    if isinstance(node, cst.Call) and not context.wrapped(node.func, "model"):
        methods = [
            member
            for value in context.values(node)
            if isinstance(value, Instance)
            for name in ("__getitem__", "__iter__")
            for member in program.member(value, name)
        ]
        for function in (callee.node for callee in (*program.callees(node), *methods) if isinstance(callee, Defined)):
            home = program.source_of(function)
            results: list[cst.Return | cst.Yield] = [*home.all(cst.Return), *home.all(cst.Yield)]
            yield from (result.value for result in results if result.value and function in home.ancestors(result))


def _assigned(target: cst.CSTNode, context: Context) -> cst.CSTNode:
    kinds = (cst.Assign, cst.AnnAssign, cst.For, cst.CompFor, cst.WithItem, cst.NamedExpr)
    holder = next(
        (ancestor for ancestor in context.program.source_of(target).ancestors(target) if isinstance(ancestor, kinds)),
        target,
    )
    return getattr(holder, "iter", None) or getattr(holder, "item", None) or getattr(holder, "value", None) or target
