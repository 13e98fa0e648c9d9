"""Decide whether every rank reaches a place in the code."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.calls import last_name
from fabric_compat.utils.syntax import MAIN_GUARD

_ABOUT_RANKS = re.compile(r"(?i)rank|global_zero|is_main|master|chief|leader|primary")
_LEAVING = ("exit", "_exit", "quit")


def is_reached_by_all(node: cst.CSTNode, context: Context) -> bool:
    """Return whether no condition guards the node. With one process, only a condition about ranks counts."""
    return all(
        not context.facts.is_distributed and not _ABOUT_RANKS.search(condition)
        for condition in _list_conditions(node, context, set())
    )


def _list_conditions(node: cst.CSTNode, context: Context, seen: set[cst.CSTNode]) -> Iterator[str]:
    """Yield the code of the conditions under which `node` runs, in its function and in all callers of that."""
    source = context.program.source_of(node)
    scope = next(
        (ancestor for ancestor in source.ancestors(node) if isinstance(ancestor, (cst.FunctionDef, cst.Lambda))), None
    )
    exits: list[cst.CSTNode] = [
        statement for kind in (cst.Return, cst.Continue, cst.Break) for statement in source.all(kind)
    ]
    exits += [call for call in source.all(cst.Call) if last_name(call) in _LEAVING]
    exits += [statement for statement in source.all(cst.Raise) if last_name(statement.exc) == "SystemExit"]
    earlier = [
        exit_node
        for exit_node in exits
        if source.scope_of(exit_node) is (scope or source.module) and _can_skip(exit_node, node, source)
    ]
    earlier = [exit_node for exit_node in earlier if exit_node not in source.ancestors(node)]
    for place in (node, *earlier):
        yield from _list_enclosing_tests(place, scope, source)
    if isinstance(scope, cst.Lambda):
        yield "lambda"
    elif isinstance(scope, cst.FunctionDef) and scope not in seen:
        seen.add(scope)
        yield from (
            source.code(decorator)
            for decorator in scope.decorators
            if last_name(decorator.decorator) not in ("no_grad", "main", "staticmethod")
        )
        callers = [call for call, _ in context.program.callers(scope)]
        if not callers and scope.name.value != "run":
            yield "called from elsewhere"
        for call in callers:
            yield from _list_conditions(call, context, seen)


def _can_skip(exit: cst.CSTNode, node: cst.CSTNode, source: Source) -> bool:
    loops = [ancestor for ancestor in source.ancestors(exit) if isinstance(ancestor, (cst.For, cst.While))]
    shares_loop = bool(loops) and loops[0] in source.ancestors(node)
    if not isinstance(exit, (cst.Continue, cst.Break)):
        return source.order[exit] < source.order[node] or any(loop in source.ancestors(node) for loop in loops)
    return shares_loop


def _list_enclosing_tests(node: cst.CSTNode, scope: cst.CSTNode | None, source: Source) -> Iterator[str]:
    for parent in source.ancestors(node):
        if parent is scope:
            return
        if isinstance(parent, (cst.If, cst.IfExp, cst.While)):
            if not MAIN_GUARD.fullmatch(test := source.code(parent.test)):
                yield test
        elif isinstance(parent, (cst.BooleanOperation, cst.ExceptHandler, cst.Match, cst.BaseComp)):
            yield source.code(parent)
        elif isinstance(parent, cst.For):
            # Only a count is taken to be the same everywhere. Anything else may be this rank's share.
            if _ABOUT_RANKS.search(items := source.code(parent.iter)) or last_name(parent.iter) not in (
                "range",
                "trange",
            ):
                yield items
        elif isinstance(parent, cst.With):
            yield from (code for item in parent.items if _ABOUT_RANKS.search(code := source.code(item)))
