"""Lite's private names, and a subclass's own names that Fabric has claimed."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.legacy.methods import REMOVED_LITE_HOOKS
from fabric_compat.migrate._rule import Context, Finding, change_node, rename_node, rule
from fabric_compat.migrate.analysis.values import UNKNOWN, Instance
from fabric_compat.migrate.editing.calls import last_name, literal, make_attribute, make_call
from fabric_compat.migrate.editing.editor import Editor

_PRIVATE = {
    "_strategy": "strategy",
    "_accelerator": "accelerator",
    "_precision": "strategy.precision",
    "_precision_plugin": "strategy.precision",
    "_accelerator_connector": "_connector",
}
_OF_STRATEGIES = {"precision_plugin": "precision", "reduce": "all_reduce"}
# Read-only in Fabric, or used by its own methods.
CLAIMED = ("accelerator", "call", "logger", "loggers", "strategy", "_callbacks", "_launched", "_loggers")
_HOOKS = (*REMOVED_LITE_HOOKS, "_get_distributed_sampler", "_requires_distributed_sampler")


@rule(cst.Attribute, *_PRIVATE, *_OF_STRATEGIES, "precision")
def private_names(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name, owner = node.attr.value, node.value
    if name in _PRIVATE and context.is_member(node, name):
        fix = change_node(
            node, lambda new: make_attribute(new.value, _PRIVATE[name]).with_changes(lpar=new.lpar, rpar=new.rpar)
        )
        yield context.finding(node, "FC550", f"`.{_PRIVATE[name]}`", fix)
    elif name in _PRIVATE and context.is_lite(owner) and node in context.program.stores.get(name, ()):
        yield context.finding(node, "FC550", "an argument of the constructor, or another name")
    elif name in _OF_STRATEGIES and context.is_member(owner, "_strategy", "strategy"):
        yield context.finding(node, "FC550", f"`.{_OF_STRATEGIES[name]}`", rename_node(node.attr, _OF_STRATEGIES[name]))
    elif name == "precision" and context.is_member(owner, "_precision", "_precision_plugin"):

        def shorten(editor: Editor) -> None:
            helper = editor.helper("shorten_precision", node)
            editor.change(node, lambda new: make_call(helper, new))

        if last_name(context.source.parents[context.source.parents[node]]) != "shorten_precision":
            yield context.finding(node, "FC550", "the helper `shorten_precision`", shorten)


@rule(cst.Attribute, "_accelerator_connector")
def connector(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    parent = context.source.parents[node]
    if isinstance(parent, cst.Attribute) and context.is_member(node, "_accelerator_connector"):
        yield context.finding(parent, "FC550", "`strategy` or `accelerator`")


def _is_claimed(name: str, cls: cst.ClassDef, context: Context) -> bool:
    classes = context.program.classes
    lites = [subclass for subclass in classes.list_subclasses(cls) if classes.is_lite(subclass)]
    return name in CLAIMED and not context.release.has_old_fabric and any(classes.defines(lite, name) for lite in lites)


def _free(name: str) -> str:
    return f"_own{name}" if name.startswith("_") else f"own_{name}"


@rule(cst.Attribute, *CLAIMED)
def claimed_attribute(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name = node.attr.value
    values = context.values(node.value) if name in CLAIMED else frozenset()
    owners = [value for value in values if isinstance(value, Instance) and _is_claimed(name, value.cls, context)]
    if owners:
        fix = rename_node(node.attr, _free(name))
        yield context.finding(node, "FC551", f"`.{_free(name)}`", fix if len(owners) == len(values) else None)
    elif (
        values == UNKNOWN
        and context.facts.lite_escapes
        and any(_is_claimed(name, candidate, context) for candidate in context.program.classes.all)
    ):
        yield context.finding(node, "FC551", f"`.{_free(name)}`, if this is the Lite object")


@rule(cst.Call, "getattr", "hasattr", "setattr", "delattr")
def claimed_by_name(call: cst.Call, context: Context) -> Iterator[Finding]:
    if last_name(call.func) not in ("getattr", "hasattr", "setattr", "delattr") or len(call.args) < 2:
        return
    owners, text = context.values(call.args[0].value), call.args[1].value
    if (name := literal(text)) in CLAIMED and any(
        isinstance(owner, Instance) and _is_claimed(name, owner.cls, context) for owner in owners
    ):
        yield context.finding(text, "FC551", f'`"{_free(name)}"`', rename_node(text, f'"{_free(name)}"'))


@rule(cst.ClassDef)
def claimed_in_the_body(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    for name in CLAIMED:
        for binding in context.source.bindings.get((cls, name), ()) if _is_claimed(name, cls, context) else ():
            site = binding.site.name if isinstance(binding.site, cst.FunctionDef) else binding.site
            uses = [
                node
                for node in context.source.all(cst.Name)
                if node.value == name and context.source.scope_of(node) is cls and context.source.is_reference(node)
            ]

            def fix(editor: Editor, names: tuple[cst.CSTNode, ...] = (site, *uses), new: str = _free(name)) -> None:
                for use in names:
                    editor.rename(cst.ensure_type(use, cst.Name), new)

            yield context.finding(site, "FC551", f"`{_free(name)}`", fix if isinstance(site, cst.Name) else None)
    for name in _HOOKS if context.program.classes.is_lite(cls) else ():
        for binding in context.source.bindings.get((cls, name), ()):
            yield context.finding(binding.site, "FC550", "an override of the public method around it", old=name)


@rule(cst.FunctionDef, "master_address", "master_port")
def old_environment_method(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    if is_old_environment_method(function, context):
        new = function.name.value.replace("master", "main")
        yield context.finding(function.name, "FC550", f"a property `{new}`, and add a static method `detect`")


def is_old_environment_method(function: cst.FunctionDef, context: Context) -> bool:
    cls = context.program.classes.owner(function) if function.name.value in ("master_address", "master_port") else None
    return cls is not None and any(base.endswith("Environment") for base in context.program.classes.outside_bases(cls))
