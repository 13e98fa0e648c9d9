"""Uses of what the libraries around Lightning have removed. The table is the one that `run` applies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import libcst as cst

from fabric_compat.bridges.table import Bridge
from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.source import module_of
from fabric_compat.migrate.analysis.triage import get_spelled_path, index_bridges
from fabric_compat.migrate.analysis.values import CallResult, Defined, Instance
from fabric_compat.migrate.editing.calls import NOT_LITERAL, is_starred, last_name, literal
from fabric_compat.migrate.editing.editor import Fix
from fabric_compat.migrate.editing.replacing import replace_attribute, replace_call, replace_import, retire_import


def _find_bridges(name: str | None, context: Context) -> list[Bridge]:
    """Return the bridges whose function, class or module has this last name."""
    bridges = index_bridges().get(name or "", []) if context.release.has_bridges else []
    # A call that still works is only a finding in code that is known to be old.
    return [bridge for bridge in bridges if bridge.kind not in ("result", "difference") or context.facts.is_old]


def _report(node: cst.CSTNode, bridge: Bridge, context: Context, fix: Fix | None, *retired: cst.CSTNode) -> Finding:
    return Finding(node, context.finding(node, bridge.format_code(), bridge.use, old=bridge.old).notes, fix, retired)


def _find_removed(path: str, context: Context) -> Bridge | None:
    bridges = _find_bridges(path.rpartition(".")[2], context)
    return next((bridge for bridge in bridges if bridge.kind in ("name", "module") and bridge.path == path), None)


def _look_up(module: Bridge, name: str) -> str | None:
    """Return the code for a name of a removed module."""
    names = module.rewrite if isinstance(module.rewrite, Mapping) else {"*": module.rewrite}
    return names.get(name) or (f"{names['*']}{name}" if names.get("*") else None)


@rule(cst.ImportAlias, programs="any")
def removed_imports(alias: cst.ImportAlias, context: Context) -> Iterator[Finding]:
    statement = context.source.parents[alias]
    module = module_of(statement) if isinstance(statement, cst.ImportFrom) else ""
    whole = _find_removed(module, context)
    bridge = whole or _find_removed(f"{module}.{alias.evaluated_name}".removeprefix("."), context)
    if bridge is None or _is_guarded(statement, context):
        return
    if bridge.kind == "module" and not whole:  # Its uses are rewritten one by one.
        yield _report(
            alias, bridge, context, partial(retire_import, alias) if _are_uses_known(alias, bridge, context) else None
        )
    elif code := _look_up(whole, alias.evaluated_name) if whole else bridge.rewrite:
        yield _report(alias, bridge, context, partial(replace_import, alias, str(code)), alias)
    else:
        yield _report(alias, bridge, context, None)


def _are_uses_known(alias: cst.ImportAlias, module: Bridge, context: Context) -> bool:
    """Return whether the imported module is only ever used for names that can be rewritten."""
    source = context.source
    name = alias.evaluated_alias or last_name(alias.name)
    nodes = [
        *filter(source.is_reference, source.list_named(cst.Name, [name])),
        *source.list_named(cst.Attribute, [name]),
    ]
    uses = [node for node in nodes if not _is_in_import(node, context) and module.path in context.paths(node)]
    parents = [source.parents[node] for node in uses]
    return all(isinstance(parent, cst.Attribute) and _look_up(module, parent.attr.value) for parent in parents)


def _is_in_import(node: cst.CSTNode, context: Context) -> bool:
    return any(isinstance(outer, (cst.Import, cst.ImportFrom)) for outer in context.source.ancestors(node))


@rule(cst.ImportStar, programs="any")
def stars_from_removed_modules(star: cst.ImportStar, context: Context) -> Iterator[Finding]:
    statement = cst.ensure_type(context.source.parents[star], cst.ImportFrom)
    if (bridge := _find_removed(module_of(statement), context)) and not _is_guarded(statement, context):
        yield _report(statement, bridge, context, None)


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


@rule(cst.Module, programs="any")
def removed_attributes(_: cst.Module, context: Context) -> Iterator[Finding]:
    source, index = context.source, index_bridges()
    for node in source.list_named(cst.Attribute, index) + source.list_named(cst.Name, _list_modules(index)):
        is_name = isinstance(node, cst.Name)
        if (isinstance(node, cst.Name) and not source.is_reference(node)) or _is_in_import(node, context):
            continue
        bridge = next(filter(None, (_find_removed(path, context) for path in context.paths(node))), None)
        if bridge is None and not is_name and not any(isinstance(value, Defined) for value in context.values(node)):
            # The class of an object is rarely visible in the source, so a removed method is known by its name alone.
            named = _find_bridges(last_name(node), context)
            bridge = next((item for item in named if item.kind == "name" and "." in item.attribute), None)
            is_own = bridge is not None and context.facts.mentions(rf"def {last_name(node)}\(|\.{last_name(node)} = ")
            if bridge is not None and is_own and not _is_guarded(node, context):
                yield _report(node, bridge, context, None)
                continue
        if bridge is None or (is_name and bridge.kind == "name") or _is_guarded(node, context):
            continue
        parent, code = source.parents[node], bridge.rewrite
        if bridge.kind == "module":
            node, code = (
                (parent, _look_up(bridge, parent.attr.value)) if isinstance(parent, cst.Attribute) else (node, None)
            )
        fix = (
            replace_attribute(node, code, bridge, source)
            if isinstance(node, cst.Attribute) and isinstance(code, str)
            else None
        )
        yield _report(node, bridge, context, fix)


def _list_modules(index: Mapping[str, list[Bridge]]) -> list[str]:
    return [name for name, bridges in index.items() if bridges[0].kind == "module"]


@rule(cst.Module, programs="any")
def old_calls(_: cst.Module, context: Context) -> Iterator[Finding]:
    for call in context.source.list_named(cst.Call, {*index_bridges(), "__init__"}):
        reported = set()
        for path, has_self in _list_callees(call, context):
            for bridge in _find_bridges(path.rpartition(".")[2], context):
                is_call = bridge.kind not in ("name", "module") and _is_exported_as(bridge, path)
                if is_call and bridge.old not in reported and _is_old_call(bridge, call, has_self):
                    reported.add(bridge.old)
                    yield _report(call, bridge, context, replace_call(call, bridge, has_self))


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
    name = get_spelled_path(bridge).removeprefix(f"{bridge.module}.")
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
    for star in context.source.all(cst.ImportStar):
        yield from stars_from_removed_modules(star, context)
    yield from removed_attributes(context.source.module, context)
    yield from old_calls(context.source.module, context)
