"""Write the code that a row of the bridges' table gives for an old name or call. `table.Rewrite` has its syntax."""

from __future__ import annotations

import re
from collections.abc import Mapping

import libcst as cst

from fabric_compat.bridges.table import Bridge
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.calls import is_starred, last_name, literal, with_arguments, with_keywords
from fabric_compat.migrate.editing.editor import Editor, Fix

_TARGET = r"[\w.]+:[\w.]*"
_ARGUMENTS = "{arguments}"


def _expand(code: str, place: cst.CSTNode, editor: Editor) -> str:
    if re.fullmatch(_TARGET, code):
        return editor.spell(code, place)
    return re.sub(rf"\{{({_TARGET})\}}", lambda found: editor.spell(found[1], place), code)


def replace_import(alias: cst.ImportAlias, code: str, editor: Editor) -> None:
    """Bind the name of a retired import to the new code, so that its uses here and in other files stay as they are."""
    statement, name = editor.source.parents[alias], alias.evaluated_alias or alias.evaluated_name
    is_target = re.fullmatch(_TARGET, code)
    if is_target and code.startswith("fabric_compat."):
        editor.import_helper(code, statement, name)
    elif is_target and not code.startswith("builtins:") and "." not in code.partition(":")[2]:
        editor.imports.add(code.replace(":", ".").rstrip("."), statement, statement, name)
    elif code != f"builtins:{name}":
        editor.insert_after(editor.source.statement_of(statement), f"{name} = {_expand(code, statement, editor)}")


def retire_import(alias: cst.ImportAlias, editor: Editor) -> None:
    """Remove the import of a module whose uses are all rewritten. `import a.b` goes on importing `a`."""
    statement, (root, dot, _) = editor.source.parents[alias], alias.evaluated_name.partition(".")
    editor.imports.retire(alias)
    if dot and not alias.asname and len(editor.source.lookup(alias, root)) == 1:
        editor.imports.add(root, statement, alias)


def replace_attribute(node: cst.Attribute, code: str, bridge: Bridge, source: Source) -> Fix | None:
    """Return the fix for `owner.name`, or `None` if the way in which it is used has none."""
    parent = source.parents[node]
    module, _, name = code.partition(":")
    if code.startswith(".") or (module == bridge.module and name):
        new = cst.parse_expression(f"_.{name or code[1:]}")
        return lambda editor: editor.change(node, lambda old: new.deep_replace(_find_root(new), old.value))
    if isinstance(parent, (cst.AssignTarget, cst.AugAssign, cst.Del)) and parent.target is node:
        return None
    if "." not in bridge.attribute:
        is_operand = isinstance(parent, (cst.Attribute, cst.Subscript)) or isinstance(
            getattr(parent, "operator", None), cst.Power
        )
        return lambda editor: _replace_node(node, f"({code})" if is_operand and code[0] == "-" else code, editor)
    if not (isinstance(parent, cst.Call) and parent.func is node) or last_name(node.value) == "super":
        return None

    def call_with_object(editor: Editor) -> None:
        function = cst.parse_expression(_expand(code, node, editor))

        def change(new: cst.Call) -> cst.Call:
            owner = cst.Arg(cst.ensure_type(new.func, cst.Attribute).value)
            return with_arguments(new, [owner, *new.args]).with_changes(func=function)

        editor.change(parent, change)

    return call_with_object


def _find_root(node: cst.BaseExpression) -> cst.BaseExpression:
    return _find_root(node.value) if isinstance(node, cst.Attribute) else node


def _replace_node(node: cst.BaseExpression, code: str, editor: Editor) -> None:
    release_import(node, editor)
    new = cst.parse_expression(_expand(code, node, editor))
    editor.change(node, lambda old: new.with_changes(lpar=old.lpar or new.lpar, rpar=old.rpar or new.rpar))


def release_import(node: cst.BaseExpression, editor: Editor) -> None:
    """Let the import go through which the old name was reached, if nothing else uses it."""
    for binding in editor.source.lookup(node, name := last_name(_find_root(node))):
        if (
            binding.imported
            and ("." in binding.imported or "lightning" in binding.imported)
            and not editor.is_exported(name)
        ):
            editor.imports.retire_if_unused(binding.site, name)


def replace_call(call: cst.Call, bridge: Bridge, has_self: bool) -> Fix | None:
    """Return the fix for an old call, or `None` if its row or the form of its arguments allows none."""
    code = bridge.rewrite
    if isinstance(code, Mapping):
        return _replace_keywords(call, code, has_self)
    if code is None:
        return None
    if not code.startswith("fabric_compat.") and any(literal(arg.value) is None for arg in call.args):
        return None  # Another function need not take the old default spelled out.
    if _ARGUMENTS not in code:
        return lambda editor: _replace_node(call.func, code, editor)

    def fix(editor: Editor) -> None:
        release_import(call.func, editor)
        new = cst.parse_expression(_expand(code.replace(_ARGUMENTS, "__arguments__"), call, editor))
        editor.change(call, lambda old: new.visit(_ArgumentFiller(old)))  # type: ignore[arg-type, return-value]

    return fix


class _ArgumentFiller(cst.CSTTransformer):
    def __init__(self, old: cst.Call) -> None:
        self.old = old

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if not (updated_node.args and last_name(updated_node.args[0].value) == "__arguments__"):
            return updated_node
        return with_arguments(self.old, [*self.old.args, *updated_node.args[1:]]).with_changes(func=updated_node.func)


def _replace_keywords(call: cst.Call, keywords: Mapping[str, str | None], has_self: bool) -> Fix | None:
    def find_changes(found: cst.Call) -> dict[int, str | None]:
        given = {index: last_name(arg.keyword) for index, arg in enumerate(found.args)}
        return {
            index: None if literal(found.args[index].value) is None else keywords[name]
            for index, name in given.items()
            if name in keywords
        }

    if find_changes(call):
        if not {last_name(arg.keyword) for arg in call.args}.isdisjoint(keywords.values()):
            return None
        return lambda editor: editor.change(call, lambda new: with_keywords(new, find_changes(new), {}))
    # An argument that was removed was the last one, so by position it is the call's last.
    if set(keywords.values()) != {None} or is_starred(call) or len(call.args) <= has_self or call.args[-1].keyword:
        return None
    return lambda editor: editor.change(call, lambda new: with_arguments(new, new.args[:-1]))
