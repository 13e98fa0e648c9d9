"""Uses of what the libraries around Lightning have removed. The table is the one that `run` applies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import libcst as cst

from fabric_compat.bridges.table import Bridge, count_bridges, list_bridges
from fabric_compat.config.releases import DEFAULT
from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.source import module_of
from fabric_compat.migrate.analysis.values import CallResult, Defined, Instance
from fabric_compat.migrate.editing.calls import NOT_LITERAL, is_starred, last_name, literal

_CONSTRUCTORS = (".__init__", ".__new__")


def _find_bridges(name: str | None, context: Context) -> list[Bridge]:
    """Return the bridges whose function, class or module has this last name."""
    bridges = _index_bridges(count_bridges()).get(name or "", []) if context.release.has_bridges else []
    # A call that still works is only a finding in code that is known to be old.
    is_old = bool(bridges) and (context.facts.has_lite or context.release is not DEFAULT)
    return [bridge for bridge in bridges if is_old or bridge.kind not in ("result", "difference")]


@lru_cache(maxsize=1)
def _index_bridges(count: int) -> dict[str, list[Bridge]]:
    """Index the table by last name. `count` makes the cached index stale when a bridge is added."""
    index = defaultdict(list)
    for bridge in list_bridges():
        if bridge.checked:
            index[_get_spelled_path(bridge).rpartition(".")[2]].append(bridge)
    return index


def _get_spelled_path(bridge: Bridge) -> str:
    """Return the path that a program writes, which for a constructor is that of its class."""
    return bridge.path.rpartition(".")[0] if bridge.path.endswith(_CONSTRUCTORS) else bridge.path


def _report(node: cst.CSTNode, bridge: Bridge, context: Context) -> Finding:
    return context.finding(node, bridge.format_code(), bridge.use, old=bridge.old)


def _report_removed(node: cst.CSTNode, path: str, context: Context) -> Iterator[Finding]:
    for bridge in _find_bridges(path.rpartition(".")[2], context):
        if bridge.kind in ("name", "module") and bridge.path == path:
            yield _report(node, bridge, context)


@rule(cst.ImportAlias, needs_lite=False)
def removed_imports(alias: cst.ImportAlias, context: Context) -> Iterator[Finding]:
    statement = context.source.parents[alias]
    prefix = f"{module_of(statement)}." if isinstance(statement, cst.ImportFrom) else ""
    if not _is_guarded(statement, context):
        yield from _report_removed(alias, prefix + alias.evaluated_name, context)


@rule(cst.ImportFrom, needs_lite=False)
def imports_from_removed_modules(statement: cst.ImportFrom, context: Context) -> Iterator[Finding]:
    if not _is_guarded(statement, context):
        yield from _report_removed(statement, module_of(statement), context)


def _is_guarded(node: cst.CSTNode, context: Context) -> bool:
    """Return whether the program has a fallback for a missing name, in a `try` around the node's statement."""
    block = context.source.parents[context.source.statement_of(node)]
    attempt = context.source.parents.get(block)
    if not isinstance(attempt, cst.Try) or block is not attempt.body:
        return False
    caught = " ".join(
        context.source.code(handler.type) if handler.type else "ImportError" for handler in attempt.handlers
    )
    # A broad handler is a fallback around an import. Around other code, it is more likely to log and carry on.
    is_import = isinstance(node, (cst.ImportAlias, cst.ImportFrom))
    if is_import and caught == "Exception":
        return True
    return any(error in caught for error in ("ImportError", "ModuleNotFoundError", "AttributeError"))


@rule(cst.Attribute, needs_lite=False)
def removed_attributes(attribute: cst.Attribute, context: Context) -> Iterator[Finding]:
    bridges = [bridge for bridge in _find_bridges(attribute.attr.value, context) if bridge.kind in ("name", "module")]
    is_imported = any(isinstance(node, (cst.Import, cst.ImportFrom)) for node in context.source.ancestors(attribute))
    if not bridges or is_imported or _is_guarded(attribute, context):
        return
    is_own = any(isinstance(value, Defined) for value in context.values(attribute))
    for bridge in bridges:
        # The class of an object is rarely visible in the source, so a removed method is known by its name alone.
        is_method = "." in bridge.attribute and not is_own
        if is_method or bridge.path in context.paths(attribute):
            yield _report(attribute, bridge, context)
            return


@rule(cst.Call, needs_lite=False)
def old_calls(call: cst.Call, context: Context) -> Iterator[Finding]:
    reported = set()
    for path, has_self in _list_callees(call, context):
        for bridge in _find_bridges(path.rpartition(".")[2], context):
            is_call = bridge.kind not in ("name", "module") and _is_exported_as(bridge, path)
            if is_call and bridge.old not in reported and _is_old_call(bridge, call, has_self):
                reported.add(bridge.old)
                yield _report(call, bridge, context)


def _list_callees(call: cst.Call, context: Context) -> Iterator[tuple[str, bool]]:
    """Yield the path of each library function that the call may reach, and whether the call spells out `self`."""
    is_constructor = last_name(call.func) == "__init__"
    for path in context.paths(call.func):
        yield path.removesuffix(".__init__"), is_constructor
    if isinstance(call.func, cst.Attribute):
        for owner in context.values(call.func.value):
            if isinstance(owner, CallResult):
                yield f"{owner.path}.{call.func.attr.value}", False
            elif isinstance(owner, Instance) and owner.is_super and is_constructor:
                yield from ((base, False) for base in context.program.classes.outside_bases(owner.cls))


def _is_exported_as(bridge: Bridge, path: str) -> bool:
    """Return whether the path names the bridge's target, in its own module or in a package above that."""
    name = _get_spelled_path(bridge).removeprefix(f"{bridge.module}.")
    package = path.removesuffix(f".{name}")
    return package != path and f"{bridge.module}.".startswith(f"{package}.")


class _AnyKeywords(dict[str, object]):
    """The keywords of a call with starred arguments, where each keyword that is not spelled out may be given too."""

    def __missing__(self, name: str) -> object:
        return NOT_LITERAL

    def __contains__(self, name: object) -> bool:
        return True

    def get(self, name: str, default: object = None) -> object:
        return self[name]


def _is_old_call(bridge: Bridge, call: cst.Call, has_self: bool) -> bool:
    """Ask the bridge's own predicate, with a placeholder for each argument that is not a literal."""
    if bridge.when is None:
        return True
    receiver = (NOT_LITERAL,) * ("." in bridge.attribute and not has_self)
    visible = [argument for argument in call.args if not argument.star]
    args = tuple(literal(argument.value) for argument in visible if argument.keyword is None)
    kwargs = {argument.keyword.value: literal(argument.value) for argument in visible if argument.keyword}
    try:
        if not bridge.when((*receiver, *args), kwargs):
            return False
        # An argument that seems to be missing may be among the starred ones.
        return not is_starred(call) or (
            not bridge.when(receiver, {}) and bridge.when((*receiver, *args), _AnyKeywords(kwargs))
        )
    except (AttributeError, LookupError, TypeError, ValueError):  # The predicate needs the real value.
        return False


def find_bridged_uses(context: Context) -> Iterator[Finding]:
    """Yield what all the rules above find in the file."""
    for alias in context.source.all(cst.ImportAlias):
        yield from removed_imports(alias, context)
    for statement in context.source.all(cst.ImportFrom):
        yield from imports_from_removed_modules(statement, context)
    for attribute in context.source.all(cst.Attribute):
        yield from removed_attributes(attribute, context)
    for call in context.source.all(cst.Call):
        yield from old_calls(call, context)
