"""One parsed file: where each node is, and what each name is bound to."""

from __future__ import annotations

import ast
import sys
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from typing import TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node

from fabric_compat.internals.libcst import TreeIndex
from fabric_compat.legacy.paths import old_modules
from fabric_compat.migrate.editing.calls import last_name
from fabric_compat.migrate.helpers.needs import FIRST_LINE, LAST_LINE
from fabric_compat.migrate.lines import split_lines
from fabric_compat.migrate.project.document import Document

MAX_CODE_CHARACTERS = 10 * 2**20
MAX_NESTING = 2000
N = TypeVar("N", bound=cst.CSTNode)
_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
SCOPES = (cst.Module, cst.FunctionDef, cst.Lambda, cst.ClassDef, *_COMPREHENSIONS)
_SCOPE_TYPES = frozenset(SCOPES)
_BINDERS = (
    *(cst.FunctionDef, cst.ClassDef, cst.Param, cst.Import, cst.ImportFrom),
    *(cst.AssignTarget, cst.AnnAssign, cst.For, cst.CompFor, cst.NamedExpr, cst.AsName),
)
# The helpers that earlier versions of `migrate` wrote into each file, with no comments around them.
_UNMARKED_HELPERS = ("save_on_rank_zero", "without_wrapper_prefix", "CastToFloat32", "fabric_flags")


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
        return f"it does not parse: {error.msg} (line {document.find_file_line(line)})"
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    # Python 3.10 parses a chain of operators of any length. A short node cannot be deep, and is not entered.
    ends = [0, *accumulate(map(len, split_lines(document.code))), len(document.code)]

    def is_long(node: ast.AST) -> bool:
        return not isinstance(node, (ast.stmt, ast.expr)) or ends[node.end_lineno or -1] - ends[node.lineno - 1] > 500

    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node) if is_long(child)]):
            return None
    raise ValueError("it is nested too deeply")


def _index_tree(module: cst.Module) -> TreeIndex:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2 * MAX_NESTING)
    try:
        return TreeIndex(module)
    finally:
        sys.setrecursionlimit(limit)


class Source:
    def __init__(self, document: Document) -> None:
        self.document, self.module = document, parse(document)
        self._index = _index_tree(self.module)
        self.parents = self._index.parents
        # Every node, numbered in the order of the text.
        self.order = dict(zip(self._index.nodes, count(), strict=False))
        self._by_type: dict[type, list[cst.CSTNode]] = defaultdict(list)
        for node in self.order:
            self._by_type[type(node)].append(node)
        self._by_name: dict[type, dict[str, list[cst.CSTNode]]] = {}
        self._scopes: dict[cst.CSTNode, cst.CSTNode] = {}
        self.bindings: dict[tuple[cst.CSTNode, str], list[Binding]] = defaultdict(list)
        for node in sorted((node for kind in _BINDERS for node in self._by_type[kind]), key=self.order.__getitem__):
            for name, binding in self._bound_by(node):
                self.bindings[self._find_binding_scope(binding.site, name), name].append(binding)

    @cached_property
    def generated_code(self) -> str:
        """The code as LibCST gives it back, to which the positions refer."""
        return "".join(self._index.tokens)

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.generated_code)

    @cached_property
    def _token_offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self._index.tokens))]

    @cached_property
    def _line_offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))][: len(self.lines) or 1]

    def _locate(self, token: int) -> tuple[int, int]:
        offset = self._token_offsets[min(token, len(self._index.tokens))]
        line = bisect_right(self._line_offsets, offset)
        return line, offset - self._line_offsets[line - 1]

    def find_start(self, node: cst.CSTNode) -> tuple[int, int]:
        """Return the node's first line, counted from 1, and its column there, counted from 0."""
        return self._locate(self._index.find_span(node)[0])

    def find_last_line(self, node: cst.CSTNode) -> int:
        return self._locate(self._index.find_span(node)[1])[0]

    @cached_property
    def comments(self) -> dict[int, tuple[int, str]]:
        """The column and the text of each comment, by its line."""
        starts = ((self.find_start(comment), comment.value) for comment in self.all(cst.Comment))
        return {line: (column, text) for (line, column), text in starts}

    @cached_property
    def _helper_lines(self) -> list[range]:
        firsts = [line for line, (_, text) in self.comments.items() if text.startswith(FIRST_LINE)]
        lasts = [line for line, (_, text) in self.comments.items() if text == LAST_LINE]
        unmarked = [item.site for name in _UNMARKED_HELPERS for item in self.bindings.get((self.module, name), ())]
        return [
            *map(range, firsts, lasts),
            *(
                range(self.find_start(site)[0], self.find_last_line(site) + 1)
                for site in unmarked
                if isinstance(site, (cst.FunctionDef, cst.ClassDef))
            ),
        ]

    def is_in_helper(self, node: cst.CSTNode) -> bool:
        """Return whether the node is in a helper that an earlier migration wrote into this file."""
        return (
            bool(self._helper_lines)
            and node is not self.module
            and any(self.find_start(node)[0] in lines for lines in self._helper_lines)
        )

    def list_named(self, kind: type[N], names: Collection[str]) -> list[N]:
        """Return the nodes whose last name is one of these, or is an alias of one."""
        if kind not in self._by_name:
            self._by_name[kind] = defaultdict(list)
            for node in self.all(kind):
                self._by_name[kind][last_name(getattr(node, "name", node))].append(node)
        index = self._by_name[kind]
        aliases = [alias for name in self._aliases.keys() & names for alias in self._aliases[name]]
        found = [node for name in {*(index.keys() & names), *aliases} for node in index.get(name, ())]
        return sorted(found, key=self.order.__getitem__)  # type: ignore[arg-type]

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        for alias in self.all(cst.ImportAlias):
            found[last_name(alias.name)] += [last_name(alias.asname.name)] if alias.asname else []
        for assignment in self.all(cst.Assign):
            if isinstance(assignment.value, (cst.Name, cst.Attribute)):
                found[last_name(assignment.value)].append(last_name(assignment.targets[0].target))
        return found

    def all(self, kind: type[N]) -> list[N]:
        return self._by_type[kind]  # type: ignore[return-value]

    def list_children(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the children without the punctuation. LibCST's own property visits and copies the node."""
        return self._children.get(node, [])

    @cached_property
    def _children(self) -> dict[cst.CSTNode, list[cst.CSTNode]]:
        children = defaultdict(list)
        for node, parent in self.parents.items():
            children[parent].append(node)
        return children

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        parent = self.parents.get(node)
        while parent is not None:
            yield parent
            parent = self.parents.get(parent)

    def enclosing(self, node: cst.CSTNode, kind: type[N]) -> N | None:
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kind)), None)

    def statement_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """The nearest statement or clause that starts a line, and so can have a comment above it."""
        return next(outer for outer in (node, *self.ancestors(node)) if hasattr(outer, "leading_lines"))

    def top_level(self, node: cst.CSTNode) -> cst.CSTNode:
        return [node, *self.ancestors(node)][-2]

    def code(self, node: cst.CSTNode) -> str:
        span = self._index.spans.get(id(node))
        return self.module.code_for_node(node) if span is None else "".join(self._index.tokens[span[0] : span[1]])

    def scope_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """Bases, decorators, defaults and annotations belong to the scope around their definition."""
        if node not in self._scopes:
            child, scope = node, self.parents.get(node, self.module)
            while type(scope) not in _SCOPE_TYPES or (
                type(scope) in (cst.FunctionDef, cst.ClassDef) and child is not getattr(scope, "body", None)
            ):
                child, scope = scope, self.parents[scope]
            self._scopes[node] = scope
        return self._scopes[node]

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
