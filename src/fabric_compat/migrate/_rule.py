"""What a rule is given and what it returns. A rule registers itself for one type of node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

import libcst as cst

from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate.analysis.facts import Facts
from fabric_compat.migrate.analysis.program import Program
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.analysis.values import NONE, External, LiteMember, Values, Wrapped
from fabric_compat.migrate.editing.calls import with_keywords
from fabric_compat.migrate.editing.editor import Fix
from fabric_compat.migrate.results import Target

# Any program, one that is known to be old, one that uses Lite, or one that is written for an old Trainer.
Programs = Literal["any", "old", "lite", "trainer"]
N = TypeVar("N", bound=cst.CSTNode)
_SNIPPET_CHARACTERS = 60


@dataclass(frozen=True)
class Finding:
    """One change, with a note for each of its reasons. Without a `fix` it is left to the user, as a TODO."""

    place: cst.CSTNode
    notes: tuple[Note, ...]
    fix: Fix | None = None
    # The import aliases that the fix removes.
    retires: tuple[cst.CSTNode, ...] = ()


@dataclass(frozen=True)
class Context:
    """What a rule knows about the file that it looks at, and about the whole program."""

    source: Source
    facts: Facts
    target: Target

    @property
    def program(self) -> Program:
        return self.facts.program

    @property
    def release(self) -> Release:
        return self.program.release

    def values(self, node: cst.BaseExpression) -> Values:
        values = self.facts.program.values(node)
        return values - {NONE} if NONE in values else values

    def paths(self, node: cst.BaseExpression) -> list[str]:
        """Return the dotted names from outside the project that the expression can stand for."""
        return sorted(value.path for value in self.values(node) if isinstance(value, External))

    def is_member(self, node: cst.BaseExpression, *names: str) -> bool:
        """Return whether the expression is certainly one of these attributes of Lite itself."""
        values = self.values(node)
        return bool(values) and all(isinstance(value, LiteMember) and value.name in names for value in values)

    def is_lite(self, node: cst.BaseExpression) -> bool:
        return bool(values := self.values(node)) and all(map(self.program.is_lite, values))

    def wrapped(self, node: cst.BaseExpression | None, kind: str) -> list[Wrapped]:
        """Return the results of `setup` that the expression can be."""
        return (
            [value for value in self.values(node) if isinstance(value, Wrapped) and value.kind == kind] if node else []
        )

    def is_wrapped(self, node: cst.BaseExpression, kind: str) -> bool:
        return 0 < len(self.wrapped(node, kind)) == len(self.values(node))

    def find_lite_name(self, place: cst.CSTNode) -> str | None:
        """Return a name that holds the Lite object at `place`."""
        source, scopes = self.source, list(self.source.visible_scopes(place))
        names = (name for scope in scopes for home, name in source.bindings if home is scope)
        for name in names:
            is_set = all(source.order[binding.site] < source.order[place] for binding in source.reaching(place, name))
            values = self.program.named(place, name)
            if is_set and values and all(map(self.program.is_lite, values)):
                return name
        return None

    def snippet(self, node: cst.CSTNode) -> str:
        return snippet(self.source.code(node))

    def finding(
        self, place: cst.CSTNode, code: str, new: str, fix: Fix | None = None, old: str | None = None
    ) -> Finding:
        return Finding(place, (Note(code, old or self.snippet(place), new),), fix)


def change_node(node: N, function: Callable[[N], cst.CSTNode]) -> Fix:
    return lambda editor: editor.change(node, function)


def rename_node(node: cst.BaseExpression, code: str) -> Fix:
    return lambda editor: editor.rename(node, code)


def rewrite_keywords(call: cst.Call, names: Mapping[int, str | None], values: Mapping[str, str]) -> Fix:
    """Change the call's keywords, as `with_keywords` does."""
    return change_node(call, lambda new: with_keywords(new, names, values))


def snippet(code: str) -> str:
    """Code as one short line that is safe in a comment and on a terminal."""
    line = "".join(
        character if character.isprintable() else "?" for character in " ".join(re.sub(r"\s+# .*", "", code).split())
    )
    return line if len(line) <= _SNIPPET_CHARACTERS else f"{line[: _SNIPPET_CHARACTERS - 3]}..."


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Iterable[Finding]]
    targets: tuple[Target, ...]
    programs: Programs
    names: Collection[str]


RULES: dict[type[cst.CSTNode], list[Rule]] = defaultdict(list)


def rule(
    kind: type[N], *names: str, targets: tuple[Target, ...] = ("fabric",), programs: Programs = "lite"
) -> Callable[[Callable[[N, Context], Iterator[Finding]]], Callable[[N, Context], Iterator[Finding]]]:
    """Register a function as a rule for nodes of type `kind`, and only for those with one of the last `names` if given.

    By default, a rule applies only to a program that uses Lite and is migrated to plain Fabric.
    """

    def register(function: Callable[[N, Context], Iterator[Finding]]) -> Callable[[N, Context], Iterator[Finding]]:
        RULES[kind].append(Rule(function, targets, programs, names))
        return function

    return register
