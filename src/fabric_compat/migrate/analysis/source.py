"""One parsed file: where each node is, and what each name is bound to."""

from __future__ import annotations

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from fabric_compat.legacy.paths import old_modules
from fabric_compat.migrate.project.document import Document

MAX_CODE_CHARACTERS = 10 * 2**20
MAX_NESTING = 2000
N = TypeVar("N", bound=cst.CSTNode)
_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
SCOPES = (cst.Module, cst.FunctionDef, cst.Lambda, cst.ClassDef, *_COMPREHENSIONS)
_LAYOUT = (cst.BaseParenthesizableWhitespace, cst.EmptyLine, cst.TrailingWhitespace, cst.Comma)


@dataclass(frozen=True, eq=False)
class Binding:
    """`site` gives a name its value: an import alias, a definition, a parameter, or the target of an assignment."""

    site: cst.CSTNode
    # For an import, the dotted name that it stands for, with a dot for each level of a relative one.
    imported: str | None = None


def parse(document: Document) -> cst.Module:
    if len(document.code) > MAX_CODE_CHARACTERS:
        raise ValueError(f"it has more than {MAX_CODE_CHARACTERS // 2**20} MiB of code")
    syntax_error = _find_syntax_error(document)
    try:
        module = cst.parse_module(document.code)
        return module.with_changes(has_trailing_newline=True) if document.code.endswith("\r") else module
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise ValueError(syntax_error or f"it does not parse: {str(error).splitlines()[0]}") from None


def _find_syntax_error(document: Document) -> str | None:
    """Return Python's own error, if any; the syntax may be a newer Python's.

    Deep nesting raises, as it crashes libcst.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(document.code)
    except SyntaxError as error:
        if "too many" in error.msg:
            raise ValueError("it is nested too deeply") from None
        line = min(error.lineno or 1, document.code.count("\n") or 1)
        return f"it does not parse: {error.msg} (line {document.file_line(line)})"
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    # Python 3.10 parses a chain of operators of any length.
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return None
    raise ValueError("it is nested too deeply")


class Source:
    def __init__(self, document: Document) -> None:
        self.document, self.module = document, parse(document)
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        # Every node, numbered in the order of the text.
        self.order: dict[cst.CSTNode, int] = {}
        pending: list[cst.CSTNode] = [self.module]
        while pending:
            node = pending.pop()
            self.order[node] = len(self.order)
            children = [child for child in node.children if not isinstance(child, _LAYOUT)]
            self.parents.update(dict.fromkeys(children, node))
            pending.extend(reversed(children))
        self.bindings: dict[tuple[cst.CSTNode, str], list[Binding]] = defaultdict(list)
        for node in self.order:
            for name, binding in self._bound_by(node):
                self.bindings[self._find_binding_scope(binding.site, name), name].append(binding)

    @cached_property
    def positions(self) -> dict[cst.CSTNode, CodeRange]:
        return dict(MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider))

    @cached_property
    def lines(self) -> list[str]:
        return re.split(r"\r\n?|\n", self.document.code)

    @cached_property
    def lines_in_strings(self) -> set[int]:
        spans = (
            self.positions[string] for kind in (cst.SimpleString, cst.FormattedString) for string in self.all(kind)
        )
        return {line for span in spans for line in range(span.start.line + 1, span.end.line + 1)}

    @cached_property
    def _by_type(self) -> dict[type, list[cst.CSTNode]]:
        nodes: dict[type, list[cst.CSTNode]] = defaultdict(list)
        for node in self.order:
            nodes[type(node)].append(node)
        return nodes

    def all(self, kind: type[N]) -> list[N]:
        return self._by_type[kind]  # type: ignore[return-value]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parents:
            yield (node := self.parents[node])

    def enclosing(self, node: cst.CSTNode, kind: type[N]) -> N | None:
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kind)), None)

    def statement_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """The nearest statement or clause that starts a line, and so can have a comment above it."""
        return next(outer for outer in (node, *self.ancestors(node)) if hasattr(outer, "leading_lines"))

    def top_level(self, node: cst.CSTNode) -> cst.CSTNode:
        return [node, *self.ancestors(node)][-2]

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def scope_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """Bases, decorators, defaults and annotations belong to the scope around their definition."""
        child = node
        for parent in self.ancestors(node):
            is_header = isinstance(parent, (cst.FunctionDef, cst.ClassDef)) and child is not parent.body
            if isinstance(parent, SCOPES) and not is_header:
                return parent
            child = parent
        return self.module

    def visible_scopes(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        yield (scope := self.scope_of(node))
        while scope is not self.module:
            if not isinstance(scope := self.scope_of(scope), cst.ClassDef):
                yield scope

    def lookup(self, node: cst.CSTNode, name: str) -> list[Binding]:
        """Every binding that `name` can have where `node` stands."""
        return next((found for scope in self.visible_scopes(node) if (found := self.bindings.get((scope, name)))), [])

    def reaching(self, node: cst.CSTNode, name: str) -> list[Binding]:
        """Return the bindings of `lookup` that no later assignment has certainly replaced."""
        bindings, here = self.lookup(node, name), self.order[node]
        if len(bindings) < 2:
            return bindings
        around = set(self.ancestors(node))
        is_local = self.bindings.get((self.scope_of(node), name)) is bindings
        statement = self.statement_of(node)
        earlier = [binding for binding in bindings if self.order[binding.site] < here or not is_local]
        earlier = [
            binding
            for binding in earlier
            if isinstance(binding.site, cst.Param) or self._line_of(binding) is not statement
        ]
        last = max((index for index, binding in enumerate(earlier) if self._always_runs(binding, around)), default=0)
        loops = [outer for outer in around if isinstance(outer, (cst.For, cst.While))]
        if earlier:  # A loop brings later assignments round again, unless the last earlier one is inside it too.
            loops = [loop for loop in loops if loop not in self.ancestors(earlier[last].site)]
        again = [
            binding
            for binding in bindings
            if binding not in earlier and not set(self.ancestors(binding.site)).isdisjoint(loops)
        ]
        return [*earlier[last:], *again] or bindings

    def _line_of(self, binding: Binding) -> cst.CSTNode | None:
        statement = self.statement_of(binding.site)
        return statement if isinstance(statement, cst.SimpleStatementLine) else None

    def _always_runs(self, binding: Binding, around: set[cst.CSTNode]) -> bool:
        line = self._line_of(binding)
        return line is not None and self.parents[line] in around

    def is_reference(self, name: cst.Name) -> bool:
        parent = self.parents[name]
        if isinstance(parent, (cst.Attribute, cst.Arg)) and name is not parent.value:
            return False
        if isinstance(parent, (cst.FunctionDef, cst.ClassDef, cst.Param)) and name is parent.name:
            return False
        return not any(isinstance(ancestor, (cst.Import, cst.ImportFrom)) for ancestor in self.ancestors(name))

    def _find_binding_scope(self, site: cst.CSTNode, name: str) -> cst.CSTNode:
        if isinstance(site, cst.Param):
            return self.parents[self.parents[site]]
        scope = self.scope_of(site)
        declared = (statement for statement in self.all(cst.Global) if self.scope_of(statement) is scope)
        return (
            self.module if any(item.name.value == name for statement in declared for item in statement.names) else scope
        )

    def _bound_by(self, node: cst.CSTNode) -> Iterator[tuple[str, Binding]]:
        if isinstance(node, (cst.FunctionDef, cst.ClassDef, cst.Param)):
            yield node.name.value, Binding(node)
        elif isinstance(node, cst.Import):
            for alias in node.names:
                root = alias.evaluated_name.partition(".")[0]
                yield alias.evaluated_alias or root, Binding(alias, alias.evaluated_name if alias.asname else root)
        elif isinstance(node, cst.ImportFrom):
            yield from _bound_by_import_from(node)
        elif isinstance(node, (cst.AssignTarget, cst.AnnAssign, cst.For, cst.CompFor, cst.NamedExpr)):
            yield from ((name.value, Binding(name)) for name in list_targets(node.target) if isinstance(name, cst.Name))
        elif isinstance(node, cst.AsName) and not isinstance(self.parents[node], cst.ImportAlias):
            yield from ((name.value, Binding(name)) for name in list_targets(node.name) if isinstance(name, cst.Name))


def module_of(node: cst.ImportFrom) -> str:
    return "." * len(node.relative) + ((node.module and get_full_name_for_node(node.module)) or "")


def _bound_by_import_from(node: cst.ImportFrom) -> Iterator[tuple[str, Binding]]:
    module = module_of(node)
    prefix = module if module.endswith(".") else f"{module}."
    if isinstance(node.names, cst.ImportStar):
        yield "*", Binding(node.names, prefix)
        yield from ((name, Binding(node.names, prefix + name)) for name in old_modules().get(module, ()) if name != "*")
    else:
        for alias in node.names:
            yield alias.evaluated_alias or alias.evaluated_name, Binding(alias, prefix + alias.evaluated_name)


def list_targets(target: cst.BaseExpression) -> Iterator[cst.BaseExpression]:
    if isinstance(target, (cst.Tuple, cst.List)):
        for element in target.elements:
            yield from list_targets(element.value)
    else:
        yield target
