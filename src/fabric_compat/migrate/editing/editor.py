"""Collect the changes to one file, and make them all at once."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import libcst as cst

from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate.analysis.facts import Facts
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.calls import walk
from fabric_compat.migrate.editing.importing import Imports
from fabric_compat.migrate.helpers.needs import FIRST_LINE, LAST_LINE, PLACEHOLDER, HelperNeeds
from fabric_compat.migrate.helpers.rendering import name_release, render_helpers

Fix = Callable[["Editor"], None]
N = TypeVar("N", bound=cst.CSTNode)
TODO = re.compile(r"#\s*TODO\((FC\d{3})\):?[ \t]*(.*)")
_COMMENT_WIDTH = 116
_BLANK = cst.EmptyLine(indent=False)


def has_todo(statement: Any, code: str) -> bool:
    lines = statement.header if isinstance(statement, cst.Module) else statement.leading_lines
    return any(line.comment and f"TODO({code})" in line.comment.value for line in lines)


def describe_use_elsewhere(module: str, name: str) -> str:
    """Return a pattern for the text by which another file may take `name` from a module."""
    return rf"\b{re.escape(module)}(\.{name}\b|\s+as\s|\s+import\s+(\*|(\([^)]*|.*)\b{name}\b))"


class Editor:
    def __init__(
        self, source: Source, retired: Collection[cst.CSTNode], facts: Facts, *, has_own_helpers: bool
    ) -> None:
        release, self._mentions = facts.program.release, facts.mentions
        self.helper_needs, self._release, self._has_own_helpers = HelperNeeds(), release, has_own_helpers
        self.source, self.imports = source, Imports(source, retired)
        self._changes: dict[cst.CSTNode, list[Callable[[Any], cst.CSTNode]]] = defaultdict(list)
        self._before: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._helper_users: list[cst.CSTNode] = []
        self._after: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._comments: dict[cst.CSTNode, str] = {}
        self._todos: dict[cst.CSTNode, list[Note]] = defaultdict(list)
        self._removed: set[cst.CSTNode] = set()

    def change(self, node: N, function: Callable[[N], cst.CSTNode]) -> None:
        """Replace `node` by `function(node)`. The function gets the node with the changes inside it already made."""
        self._changes[node].append(function)

    def rename(self, node: cst.BaseExpression, code: str) -> None:
        new = cst.parse_expression(code)
        self.change(node, lambda old: new.with_changes(lpar=old.lpar or new.lpar, rpar=old.rpar or new.rpar))

    def insert_before(self, statement: cst.CSTNode, code: str) -> None:
        self._before[statement].append(cst.parse_statement(code))

    def insert_after(self, statement: cst.CSTNode, code: str) -> None:
        """Add statements, with the blank lines above them in `code`."""
        self._after[statement] += cst.parse_module(f"pass\n{code}\n").body[1:]

    def remove(self, statement: cst.CSTNode) -> None:
        self._removed.add(statement)

    def helper(self, name: str, place: cst.CSTNode, *features: str) -> str:
        """Return the name by which code at `place` can use a helper. `HelperNeeds` explains the arguments."""
        self.helper_needs |= HelperNeeds(frozenset({name}), frozenset(features))
        path = f"{PLACEHOLDER}.{name.rpartition(':')[2]}"
        self._helper_users.append(place)
        return self.imports.find_free_name(path) if self._has_own_helpers else self.imports.name_for(path, place)

    def is_exported(self, name: str) -> bool:
        """Return whether another file may take the name from this one."""
        stem = self.source.document.path.stem
        return stem == "__init__" or self._mentions(describe_use_elsewhere(stem, name))

    def import_helper(self, name: str, statement: cst.CSTNode, alias: str) -> str:
        """Give a helper the name that the import `statement` gave to something else."""
        if not self._has_own_helpers:
            self.helper_needs |= HelperNeeds(frozenset({name}))
            return self.imports.add(f"{PLACEHOLDER}.{name.rpartition(':')[2]}", statement, statement, alias)
        if (own := self.helper(name, statement)) != alias:
            self.insert_after(self.source.statement_of(statement), f"{alias} = {own}")
        return alias

    def spell(self, target: str, place: cst.CSTNode) -> str:
        """Return code for `"module:name"`. What lies in our own package is copied into the helpers."""
        return self.helper(target, place) if target.startswith("fabric_compat.") else self.imports.spell(target, place)

    def todo(self, place: cst.CSTNode, note: Note) -> None:
        if note not in (notes := self._todos[self.source.statement_of(place)]):
            notes.append(note)

    def result(self) -> str:
        source = self.source
        if self._has_own_helpers and self._helper_users:
            self._insert_helpers(source.top_level(min(self._helper_users, key=source.order.__getitem__)))
        # Which imports are needed shows only once the rest has been rewritten.
        self.imports.settle(_names_in_use(source.module.visit(_ChangeApplier(self, with_imports=False))))
        return source.module.visit(_ChangeApplier(self, with_imports=True)).code

    def _insert_helpers(self, place: cst.CSTNode) -> None:
        """Put the helpers above the first top-level statement that uses one."""
        helpers = render_helpers(self.helper_needs, self._release)
        names = {name: self.imports.name_for(path, place, name) for name, path in helpers.imports.items()}
        names |= {name: self.imports.find_free_name(f"{PLACEHOLDER}.{name}") for name in helpers.definitions}
        first, *rest = helpers.rename(names)
        title = cst.EmptyLine(comment=cst.Comment(f"{FIRST_LINE} {name_release(self._release)}."))
        own = [line for line in getattr(first, "leading_lines", ()) if line.comment]
        self._before[place][:0] = [first.with_changes(leading_lines=[_BLANK, _BLANK, title, *own]), *rest]
        self._comments[place] = LAST_LINE


def _names_in_use(module: cst.Module) -> set[str]:
    nodes = list(walk(module))
    imports = (node for node in nodes if isinstance(node, (cst.Import, cst.ImportFrom)))
    unused = {inner for statement in imports for inner in walk(statement)} | {
        node.attr for node in nodes if isinstance(node, cst.Attribute)
    }
    annotations = (inner for node in nodes if isinstance(node, cst.Annotation) for inner in walk(node))
    quoted = {
        word
        for annotation in annotations
        if isinstance(annotation, cst.SimpleString)
        for word in re.findall(r"\w+", annotation.value)
    }
    return quoted | {node.value for node in nodes if isinstance(node, cst.Name) and node not in unused}


class _ChangeApplier(cst.CSTTransformer):
    def __init__(self, editor: Editor, *, with_imports: bool) -> None:
        self.editor, self.with_imports = editor, with_imports

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        editor, node = self.editor, updated_node
        for function in editor._changes.get(original_node, ()):
            node = function(node)
        if original_node in editor._todos:
            node = node.with_changes(leading_lines=[*node.leading_lines, *self._format_todos(original_node)])
        if isinstance(node, (cst.Module, cst.IndentedBlock)):
            return self._rewrite_block(original_node, node)
        if isinstance(node, cst.SimpleStatementSuite):
            return node.with_changes(body=self._rewrite_small_statements(original_node, node) or [cst.Pass()])
        return node

    def _format_todos(self, statement: cst.CSTNode) -> list[cst.EmptyLine]:
        source = self.editor.source
        width = max(_COMMENT_WIDTH - source.find_start(statement)[1], 60)
        above = [statement, *([source.module] if statement is source.module.body[0] else [])]
        texts = [
            f"# TODO({note.code}): {note.message}"
            for note in self.editor._todos[statement]
            if not any(has_todo(line, note.code) for line in above)
        ]
        options: Any = {"subsequent_indent": "#   ", "break_long_words": False, "break_on_hyphens": False}
        return [
            cst.EmptyLine(comment=cst.Comment(line)) for text in texts for line in textwrap.wrap(text, width, **options)
        ]

    def _rewrite_small_statements(self, original: Any, updated: Any) -> list[cst.BaseSmallStatement]:
        result: list[cst.BaseSmallStatement] = []
        for old, new in zip(original.body, updated.body, strict=True):
            if old not in self.editor._removed:
                result += self.editor.imports.rewritten(old, new) if self.with_imports else [new]
        if len(result) == len(updated.body):
            return result
        return [statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for statement in result]

    def _rewrite_line(self, original: object, updated: object) -> list[Any]:
        if not isinstance(updated, cst.SimpleStatementLine):
            return [updated]
        small = self._rewrite_small_statements(original, updated)
        if len(updated.body) > 1 and small:
            return [updated.with_changes(body=small)]
        return [
            cst.SimpleStatementLine([statement]) if index else updated.with_changes(body=[statement])
            for index, statement in enumerate(small)
        ]

    def _rewrite_block(self, original: Any, updated: Any) -> Any:
        body: list[object] = []
        orphans: list[cst.EmptyLine] = []  # The comments above a line that was removed.
        for old, new in zip(original.body, updated.body, strict=True):
            lines = [] if old in self.editor._removed else self._rewrite_line(old, new)
            before, leading = self.editor._before.get(old, []), [*orphans, *new.leading_lines]
            if old in self.editor._comments:
                comment = cst.EmptyLine(comment=cst.Comment(self.editor._comments[old]))
                leading = [_BLANK, _BLANK, comment, _BLANK, _BLANK, *_without_first_blanks(leading)]
            elif before and isinstance(original, cst.Module) and lines:  # The new lines take over the blank ones.
                blank = [line for line in leading if not line.comment]
                before = [before[0].with_changes(leading_lines=blank), *before[1:]]
                leading = [*blank[:1] * isinstance(new, cst.BaseCompoundStatement), *_without_first_blanks(leading)]
            elif orphans and not any(line.comment for line in orphans) and new.leading_lines:
                leading = list(new.leading_lines)
            orphans = [] if lines else leading if any(line.comment for line in leading) or body else []
            if lines:
                lines[0] = lines[0].with_changes(leading_lines=leading)
            body += [*(self.editor.imports.lines_before(old) if self.with_imports else ()), *before, *lines]
            body += self.editor._after.get(old, [])
        if not body and isinstance(updated, cst.IndentedBlock):
            body = [cst.SimpleStatementLine([cst.Pass()])]
        return updated.with_changes(
            body=body, footer=[*(orphan for orphan in orphans if orphan.comment), *updated.footer]
        )


def _without_first_blanks(lines: Sequence[cst.EmptyLine]) -> Sequence[cst.EmptyLine]:
    return lines[next((index for index, line in enumerate(lines) if line.comment), len(lines)) :]
