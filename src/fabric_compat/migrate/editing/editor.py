"""Collect the changes to one file, and make them all at once."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import libcst as cst

from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.calls import walk
from fabric_compat.migrate.editing.importing import Imports

N = TypeVar("N", bound=cst.CSTNode)
TODO = re.compile(r"#\s*TODO\((FC\d{3})\):?[ \t]*(.*(?:\r?\n[ \t]*#   .*)*)")
_COMMENT_WIDTH = 116
_BLANK = cst.EmptyLine(indent=False)


@dataclass(frozen=True)
class Helper:
    """A short function or class that goes into the user's file. `{name}` in its text stands for an import's name."""

    name: str
    text: str
    imports: Sequence[str] = ()


def has_todo(statement: Any, code: str) -> bool:
    lines = statement.header if isinstance(statement, cst.Module) else statement.leading_lines
    return any(line.comment and f"TODO({code})" in line.comment.value for line in lines)


class Editor:
    def __init__(self, source: Source, retired: Collection[cst.CSTNode]) -> None:
        self.source, self.imports = source, Imports(source, retired)
        self._changes: dict[cst.CSTNode, list[Callable[[Any], cst.CSTNode]]] = defaultdict(list)
        self._before: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._helpers: dict[str, tuple[Helper, cst.CSTNode]] = {}
        self._todos: dict[cst.CSTNode, list[Note]] = defaultdict(list)
        self._removed: set[cst.CSTNode] = set()

    def change(self, node: N, function: Callable[[N], cst.CSTNode]) -> None:
        """Replace `node` by `function(node)`. The function gets the node with the changes inside it already made."""
        self._changes[node].append(function)

    def rename(self, node: cst.BaseExpression, code: str) -> None:
        self.change(node, lambda old: cst.parse_expression(code).with_changes(lpar=old.lpar, rpar=old.rpar))

    def insert_before(self, statement: cst.CSTNode, code: str) -> None:
        self._before[statement].append(cst.parse_statement(code))

    def remove(self, statement: cst.BaseSmallStatement) -> None:
        self._removed.add(statement)

    def helper(self, helper: Helper, place: cst.CSTNode) -> str:
        """Put the helper above the first top-level statement that uses it, unless the file has it. Returns its name."""
        source = self.source
        if (source.module, helper.name) not in source.bindings:
            first = self._helpers.get(helper.name, (helper, place))[1]
            self._helpers[helper.name] = helper, min(first, place, key=source.order.__getitem__)
        return helper.name

    def todo(self, place: cst.CSTNode, note: Note) -> None:
        if note not in (notes := self._todos[self.source.statement_of(place)]):
            notes.append(note)

    def result(self) -> str:
        source = self.source
        for helper, place in self._helpers.values():
            names = {path.rpartition(".")[2]: self.imports.name_for(path, place) for path in helper.imports}
            text = re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], found[0]), helper.text)  # noqa: B023
            definition = cst.parse_module(textwrap.dedent(text).strip() + "\n").body[0]
            self._before[source.top_level(place)].append(definition.with_changes(leading_lines=[_BLANK, _BLANK]))
        # Which imports are needed shows only once the rest has been rewritten.
        self.imports.settle(_names_in_use(source.module.visit(_ChangeApplier(self, with_imports=False))))
        return source.module.visit(_ChangeApplier(self, with_imports=True)).code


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
        width = max(_COMMENT_WIDTH - source.positions[statement].start.column, 60)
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
            lines, before = self._rewrite_line(old, new), self.editor._before.get(old, [])
            leading = [*orphans, *new.leading_lines]
            if before and isinstance(before[-1], cst.BaseCompoundStatement):
                leading = [_BLANK, _BLANK, *_without_first_blanks(leading)]
            orphans = [] if lines else leading if any(line.comment for line in leading) or body else []
            if lines:
                lines[0] = lines[0].with_changes(leading_lines=leading)
            body += [*(self.editor.imports.lines_before(old) if self.with_imports else ()), *before, *lines]
        if not body and isinstance(updated, cst.IndentedBlock):
            body = [cst.SimpleStatementLine([cst.Pass()])]
        return updated.with_changes(
            body=body, footer=[*(orphan for orphan in orphans if orphan.comment), *updated.footer]
        )


def _without_first_blanks(lines: Sequence[cst.EmptyLine]) -> Sequence[cst.EmptyLine]:
    return lines[next((index for index, line in enumerate(lines) if line.comment), len(lines)) :]
