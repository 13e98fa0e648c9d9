"""`setup` and `setup_dataloaders`: their keywords, what they return, and calls before the processes exist."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rule
from fabric_compat.migrate.analysis.values import SequenceValue
from fabric_compat.migrate.editing.calls import is_starred, last_name, make_call, receiver

_NEED_RANKS = ("all_gather", "barrier", "broadcast", "setup", "setup_dataloaders")
_RANKS = ("global_rank", "is_global_zero", "world_size")


@rule(cst.Arg)
def keywords(argument: cst.Arg, context: Context) -> Iterator[Finding]:
    call, old = context.source.parents[argument], last_name(argument.keyword)
    if old not in ("replace_sampler", "model") or not isinstance(call, cst.Call):
        return
    is_sampler = old == "replace_sampler"
    # No look-alike has both this method and this keyword.
    is_unfollowed = is_sampler and last_name(call) == "setup_dataloaders" and not any(context.program.callees(call))
    if context.is_member(call.func, "setup_dataloaders" if is_sampler else "setup") or is_unfollowed:
        name = cst.Name("use_distributed_sampler" if is_sampler else "module")
        fix = change_node(argument, lambda new: new.with_changes(keyword=name))
        yield context.finding(argument, "FC301", f"`{name.value}=`", fix, f"{old}=")


@rule(cst.Assign)
def result_was_a_list(assignment: cst.Assign, context: Context) -> Iterator[Finding]:
    call = assignment.value
    if not (
        isinstance(call, cst.Call) and context.release.setup_returns_list and context.is_member(call.func, "setup")
    ):
        return
    is_unpacked = isinstance(assignment.targets[0].target, (cst.Tuple, cst.List))
    if not (is_unpacked or is_starred(call)) and all(
        isinstance(value, SequenceValue) for value in context.values(call)
    ):
        yield context.finding(call, "FC525", "`list(...)`", change_node(call, lambda new: make_call("list", new)))


@rule(cst.Call, "setup_environment", *_NEED_RANKS)
def before_run(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if last_name(call.func) == "setup_environment" and owner and context.is_member(owner, "_strategy", "strategy"):
        yield context.finding(call, "FC553", "`launch()` in a class without `run`, or move the work into `run`")
    needs_launch = context.facts.is_distributed and not context.facts.calls("launch", "setup_environment")
    if needs_launch and context.is_member(call.func, *_NEED_RANKS) and _is_outside_run(call, context, set()):
        yield context.finding(call, "FC553", "it inside `run`")


@rule(cst.Attribute, *_RANKS)
def ranks_before_run(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    if context.release.ranks_known_before_run or not (
        context.facts.is_distributed and context.is_member(node, *_RANKS)
    ):
        return
    source = context.source
    scope = source.scope_of(node)
    starts = (call for call in source.list_named(cst.Call, ("run", "launch")) if source.scope_of(call) is scope)
    is_earlier = any(
        source.order[node] < source.order[start] and context.is_lite(receiver(start) or start) for start in starts
    )
    is_in_constructor = last_name(getattr(scope, "name", None)) == "__init__" and last_name(node.value) == "self"
    if is_earlier or is_in_constructor:
        yield context.finding(node, "FC556", "it after the launch, or rely on the true value")


def _is_outside_run(node: cst.CSTNode, context: Context, seen: set[cst.CSTNode]) -> bool:
    function = context.program.source_of(node).enclosing(node, cst.FunctionDef)
    if function is None:
        return True
    cls = context.program.classes.owner(function)
    is_method = cls is not None and context.program.classes.is_lite(cls)
    if function in seen or (is_method and function.name.value in ("run", "__init__")):
        return function not in seen and function.name.value == "__init__"
    seen.add(function)
    return any(_is_outside_run(call, context, seen) for call, _ in context.program.callers(function))
