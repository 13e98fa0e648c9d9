"""Change the name, the parameters and the first lines of a function."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from fabric_compat.migrate.editing.calls import last_name, walk


def list_parameters(function: cst.FunctionDef) -> Sequence[cst.Param]:
    return function.params.params


def reads_name(function: cst.FunctionDef, name: str, ignored_call: str = "") -> bool:
    """Return whether the body uses the name, other than as an argument of `ignored_call`."""
    nodes = list(walk(function.body))
    calls = (node for node in nodes if isinstance(node, cst.Call) and last_name(node.func) == ignored_call)
    ignored: set[object] = {arg.value for call in calls for arg in call.args}
    ignored |= {node.keyword for node in nodes if isinstance(node, cst.Arg)}
    ignored |= {node.attr for node in nodes if isinstance(node, cst.Attribute)}
    return any(isinstance(node, cst.Name) and node.value == name and node not in ignored for node in nodes)


def with_parameters(function: cst.FunctionDef, parameters: Sequence[cst.Param]) -> cst.FunctionDef:
    """Replace the positional parameters. The new last one gets the ending of the old last one."""
    old, new = list_parameters(function), list(parameters)
    if old and new and new[-1] is not old[-1]:
        plain = {"comma": cst.MaybeSentinel.DEFAULT, "whitespace_after_param": cst.SimpleWhitespace("")}
        new = [parameter.with_changes(**plain) if parameter is old[-1] else parameter for parameter in new]
        new[-1] = new[-1].with_changes(comma=old[-1].comma, whitespace_after_param=old[-1].whitespace_after_param)
    return function.with_changes(params=function.params.with_changes(params=new))


def with_default(parameter: cst.Param, code: str) -> cst.Param:
    space = cst.SimpleWhitespace(" " if parameter.annotation else "")
    changes = {"default": cst.parse_expression(code), "equal": cst.AssignEqual(space, space)}
    return parameter if parameter.default else parameter.with_changes(**changes)


def with_first_lines(function: cst.FunctionDef, lines: Sequence[str]) -> cst.FunctionDef:
    """Add statements at the start of the body, below its docstring."""
    if not lines:
        return function
    block = function.body
    if isinstance(block, cst.SimpleStatementSuite):
        block = cst.IndentedBlock([cst.SimpleStatementLine(block.body)], header=block.trailing_whitespace)
    start = int(function.get_docstring() is not None)
    body = [*block.body[:start], *map(cst.parse_statement, lines), *block.body[start:]]
    return function.with_changes(body=block.with_changes(body=body))


def with_decorator(function: cst.FunctionDef, name: str) -> cst.FunctionDef:
    return function.with_changes(decorators=[cst.Decorator(cst.Name(name)), *function.decorators])


def has_decorator(function: cst.FunctionDef, name: str) -> bool:
    return any(last_name(decorator.decorator).endswith(name) for decorator in function.decorators)
