"""Imports in every spelling, and the references that go through them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.paths import LITE_TO_FABRIC, find_successor, old_modules
from fabric_compat.legacy.removed import REMOVED
from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.names import is_gone
from fabric_compat.migrate.analysis.source import Binding, Source
from fabric_compat.migrate.editing.calls import last_name, literal
from fabric_compat.migrate.editing.editor import Editor, describe_use_elsewhere
from fabric_compat.migrate.rules._moves import ManualFix, Move, find_move
from fabric_compat.utils.syntax import list_imports

_ROOTS = re.compile(r"(lightning(_(app|fabric|lite))?|pytorch_lightning|fabric_compat)\b")


@dataclass(frozen=True)
class _Reference:
    """`node` stands for the dotted name `path`. It is a string in a quoted annotation, and `None` for an export."""

    node: cst.BaseExpression | None
    path: str
    move: Move | ManualFix | None
    quoted: str = ""


@rule(cst.Module, targets=("fabric", "lite"), programs="any")
def imports(_: cst.Module, context: Context) -> Iterator[Finding]:
    by_site: dict[cst.CSTNode, list[tuple[str, Binding]]] = {}
    for (_scope, name), bindings in context.source.bindings.items():
        for binding in bindings:
            if _ROOTS.match(binding.imported or "") and not context.source.is_in_helper(binding.site):
                by_site.setdefault(binding.site, []).append((name, binding))
    for site, bound in by_site.items():
        yield from _findings(site, bound, context)


def _findings(site: cst.CSTNode, bound: list[tuple[str, Binding]], context: Context) -> Iterator[Finding]:
    statement, (name, binding) = context.source.parents[site], bound[0]
    is_star = isinstance(site, cst.ImportStar)
    is_dotted = isinstance(site, cst.ImportAlias) and isinstance(statement, cst.Import)
    written = site.evaluated_name if is_dotted else (binding.imported or "").rstrip(".")  # type: ignore[attr-defined]
    references = [
        reference for name, binding in bound if name != "*" for reference in _references(name, binding, context)
    ]
    own_move = None if is_star or is_dotted else find_move(written, None, context)
    keeps_name = not (is_star or is_dotted) and _must_keep_name(name, binding, context)
    if own_move is not None and (not references or keeps_name):
        references = [
            _Reference(None, written, own_move),
            *(reference for reference in references if isinstance(reference.move, ManualFix)),
        ]
    place = statement if is_star else site
    for reference in references:
        if isinstance(reference.move, ManualFix):
            yield Finding(reference.node or place, (reference.move.note,))
    moved = [
        reference
        for reference in references
        if isinstance(reference.move, Move) and reference.move.path != reference.path
    ]
    is_broken = _is_gone(written) and (own_move is None)
    is_stuck = any(isinstance(reference.move, ManualFix) for reference in references)
    if is_broken and not moved and (references or is_stuck) and not is_dotted:
        yield from (
            () if is_stuck else [context.finding(place, "FC501", "Import the names that you use from it.", old=written)]
        )
        return
    if not (moved or is_broken) or (is_stuck and not moved):
        return
    # `import a.b` also binds `a`, which other code may go on using.
    is_root = is_dotted and binding.imported != written and binding.imported not in LITE_TO_FABRIC
    retires = is_broken if is_star or is_dotted else len(moved) == len(references)

    def fix(editor: Editor) -> None:
        for use in moved:
            _rewrite(use, name if keeps_name else None, statement, editor)
        if is_root and is_broken:
            editor.imports.add(binding.imported or "", statement, site)
        if is_dotted:
            editor.imports.retire_if_unused(site, name)

    notes = tuple(dict.fromkeys(use.move.note for use in moved if isinstance(use.move, Move)))
    notes = notes or (Note("FC500", written, "no import: nothing uses it"),)
    yield Finding(place, notes, fix, (site,) if retires and not is_stuck else ())


def _is_gone(module: str) -> bool:
    is_module = module in old_modules() or (module.rpartition(".")[2].islower() and find_successor(module) is not None)
    return module in REMOVED or (is_module and is_gone(module))


def _rewrite(reference: _Reference, name: str | None, statement: cst.CSTNode, editor: Editor) -> None:
    move, node = reference.move, reference.node
    assert isinstance(move, Move)
    if ":" in move.path:  # A helper, or a copy of our own code.
        target = move.path.removeprefix(":")
        new = editor.import_helper(target, statement, name) if name else editor.helper(target, node or statement)
    else:
        new = editor.imports.add(move.path, statement, node or statement, name)
    if isinstance(node, cst.SimpleString):
        pattern = rf"(?<![\w.]){re.escape(reference.quoted)}\b"
        editor.change(node, lambda old: old.with_changes(value=re.sub(pattern, new, old.value)))
    elif node is not None:
        editor.rename(node, new)


def _must_keep_name(name: str, binding: Binding, context: Context) -> bool:
    """Return whether the user chose the name, binds it in another way too, or offers it to other files."""
    source, site = context.source, binding.site
    if getattr(site, "asname", None) or any(other.imported is None for other in source.lookup(site, name)):
        return True
    if source.scope_of(site) is not source.module:
        return False
    is_listed = any(
        name in string.value and literal(string) == name and not source.enclosing(string, cst.Annotation)
        for string in source.all(cst.SimpleString)
    )
    if source.document.path.stem == "__init__" or (is_listed and (source.module, "__all__") in source.bindings):
        return True
    stem = source.document.path.stem
    others = context.facts.remember(_index_words, lambda: _index_words(context)).get(stem, ())
    return any(
        other is not source and re.search(describe_use_elsewhere(stem, name), other.document.code) for other in others
    )


def _index_words(context: Context) -> dict[str, list[Source]]:
    """Return the files by each word of their imports."""
    index: dict[str, list[Source]] = {}
    for source in context.program.sources:
        for word in {word for name in list_imports(source.document.code) for word in name.split(".")}:
            index.setdefault(word, []).append(source)
    return index


def _references(name: str, binding: Binding, context: Context) -> Iterator[_Reference]:
    source = context.source
    for node in source.list_named(cst.Name, [name]):
        is_use = node.value == name and source.is_reference(node) and binding in source.reaching(node, name)
        if is_use and not any(other.site is node for other in source.lookup(node, name)):
            yield _along_chain(node, binding.imported or "", context)
    for string in source.all(cst.SimpleString):
        if name in string.value and source.enclosing(string, cst.Annotation) and binding in source.lookup(string, name):
            for quoted in re.findall(rf"(?<![\w.]){name}\b[\w.]*", string.value):
                path = (binding.imported or "") + quoted.removeprefix(name)
                yield _Reference(string, path, find_move(path, string, context), quoted)


def _along_chain(node: cst.BaseExpression, path: str, context: Context) -> _Reference:
    """Go from `a` to `a.b.c` as far as it takes to reach a name that has moved."""
    while True:
        parent = context.source.parents[node]
        goes_on = isinstance(parent, cst.Attribute) and parent.value is node
        is_module = goes_on and path.rpartition(".")[2].lower() == path.rpartition(".")[2] and path not in REMOVED
        if not is_module or not isinstance(parent, cst.Attribute):
            return _Reference(node, path, find_move(path, node, context))
        if path not in old_modules() and find_successor(path) is None and (move := find_move(path, node, context)):
            return _Reference(node, path, move)
        node, path = parent, f"{path}.{parent.attr.value}"


@rule(cst.Call, "import_module", "__import__")
def import_by_name(call: cst.Call, context: Context) -> Iterator[Finding]:
    if imports_lightning_by_name(call, context):
        yield context.finding(call, "FC505", "check that the modules and names that it asks for are still there.")


def imports_lightning_by_name(call: cst.Call, context: Context) -> bool:
    is_import = last_name(call.func) in ("import_module", "__import__") and bool(call.args)
    return is_import and "lightning" in context.source.code(call.args[0])
