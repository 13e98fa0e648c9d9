"""`setup` and `setup_dataloaders`: their keywords, what they return, and calls before the processes exist."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, changing, rule
from fabric_compat.migrate.analysis.values import Several
from fabric_compat.migrate.editing.calls import call_of, is_starred, last_name, receiver

_NEED_RANKS = ("all_gather", "barrier", "broadcast", "setup", "setup_dataloaders")
_RANKS = ("global_rank", "is_global_zero", "world_size")


@rule(cst.Arg)
def keywords(argument: cst.Arg, at: Context) -> Iterator[Finding]:
    call, old = at.source.parents[argument], last_name(argument.keyword)
    if not isinstance(call, cst.Call) or old not in ("replace_sampler", "model"):
        return
    is_sampler = old == "replace_sampler"
    # No look-alike has both this method and this keyword.
    is_unfollowed = is_sampler and last_name(call) == "setup_dataloaders" and not any(at.program.callees(call))
    if at.is_member(call.func, "setup_dataloaders" if is_sampler else "setup") or is_unfollowed:
        name = cst.Name("use_distributed_sampler" if is_sampler else "module")
        fix = changing(argument, lambda new: new.with_changes(keyword=name))
        yield at.finding(argument, "FC301", f"`{name.value}=`", fix, f"{old}=")


@rule(cst.Call)
def hidden_keyword(call: cst.Call, at: Context) -> Iterator[Finding]:
    """The old keyword reaches the call through a `**`."""
    if not (at.is_member(call.func, "setup_dataloaders") and at.facts.mentions("replace_sampler")):
        return
    for argument in call.args:
        if argument.star == "**" and "use_distributed_sampler" not in at.source.code(argument):
            yield at.finding(
                argument, "FC301", "`use_distributed_sampler` for any `replace_sampler` in it", old="replace_sampler="
            )


@rule(cst.Assign)
def result_was_a_list(assignment: cst.Assign, at: Context) -> Iterator[Finding]:
    call = assignment.value
    if not (isinstance(call, cst.Call) and at.release.setup_returns_list and at.is_member(call.func, "setup")):
        return
    is_unpacked = isinstance(assignment.targets[0].target, (cst.Tuple, cst.List))
    if not (is_unpacked or is_starred(call)) and all(isinstance(value, Several) for value in at.values(call)):
        yield at.finding(call, "FC525", "`list(...)`", changing(call, lambda new: call_of("list", new)))


@rule(cst.Call)
def before_run(call: cst.Call, at: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if last_name(call.func) == "setup_environment" and owner and at.is_member(owner, "_strategy", "strategy"):
        yield at.finding(call, "FC553", "`launch()` in a class without `run`, or move the work into `run`")
    needs_launch = at.facts.is_distributed and not at.facts.calls("launch", "setup_environment")
    if needs_launch and at.is_member(call.func, *_NEED_RANKS) and _is_outside_run(call, at, set()):
        yield at.finding(call, "FC553", "it inside `run`")


@rule(cst.Attribute)
def ranks_before_run(node: cst.Attribute, at: Context) -> Iterator[Finding]:
    if at.release.ranks_known_before_run or not (at.facts.is_distributed and at.is_member(node, *_RANKS)):
        return
    source = at.source
    scope = source.scope_of(node)
    starts = (
        call for call in at.facts.calls("run", "launch") if call in source.order and source.scope_of(call) is scope
    )
    is_earlier = any(
        source.order[node] < source.order[start] and at.is_lite(receiver(start) or start) for start in starts
    )
    is_in_constructor = last_name(getattr(scope, "name", None)) == "__init__" and last_name(node.value) == "self"
    if is_earlier or is_in_constructor:
        yield at.finding(node, "FC556", "it after the launch, or rely on the true value")


def _is_outside_run(node: cst.CSTNode, at: Context, seen: set[cst.CSTNode]) -> bool:
    function = at.program.source_of(node).enclosing(node, cst.FunctionDef)
    if function is None:
        return True
    cls = at.program.classes.owner(function)
    is_method = cls is not None and at.program.classes.is_lite(cls)
    if function in seen or (is_method and function.name.value in ("run", "__init__")):
        return function not in seen and function.name.value == "__init__"
    seen.add(function)
    return any(_is_outside_run(call, at, seen) for call, _ in at.program.callers(function))
