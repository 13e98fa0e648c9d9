"""The imports that an edit adds and removes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from fabric_compat.migrate.analysis.source import Binding, Source
from fabric_compat.migrate.helpers.needs import PLACEHOLDER

_IMPORTS = (cst.Import, cst.ImportFrom)
# Importing one of these makes its subpackages available too.
_EAGER_PACKAGES = ("numpy", "pytorch_lightning", "torch", "torchvision")


@dataclass(frozen=True)
class _Needed:
    path: str
    name: str
    # Other files may import it from this one, or the old import had no use either.
    is_exported: bool


class Imports:
    def __init__(self, source: Source, retired: Collection[cst.CSTNode]) -> None:
        """`retired` holds the aliases and stars that go, whose names are therefore free."""
        self._source, self._retired = source, set(retired)
        self._retired_if_unused: dict[cst.CSTNode, str] = {}
        # By the import that they follow, or if there is none by the statement that they precede.
        self._needed: dict[cst.CSTNode, list[_Needed]] = defaultdict(list)

    def retire(self, alias: cst.CSTNode) -> None:
        self._retired.add(alias)

    def retire_if_unused(self, alias: cst.CSTNode, name: str) -> None:
        self._retired_if_unused[alias] = name

    def spell(self, target: str, place: cst.CSTNode) -> str:
        """Return code for `"module:name"` or `"module:"`, through an import that the file has if there is one."""
        module, _, attribute = target.partition(":")
        first, dot, rest = attribute.partition(".")
        if module == "builtins" and not self._source.lookup(place, first):
            return attribute
        known = {binding.imported: name for name, binding in self._list_earlier(place)}
        root, _, below = module.partition(".")
        if f"{module}.{first}" in known:
            return known[f"{module}.{first}"] + dot + rest
        if module in known or (root in _EAGER_PACKAGES and root in known and below.isalpha()):
            return ".".join(
                filter(None, [known[module], attribute] if module in known else [known[root], below, attribute])
            )
        if not (below and attribute):
            return ".".join(filter(None, [self.name_for(module, place), attribute]))
        return self.name_for(f"{module}.{first}", place) + dot + rest

    def name_for(self, path: str, place: cst.CSTNode, preferred: str | None = None) -> str:
        """Return the name by which code at `place` can use `path`, and import it at the top of the file if need be."""
        source, top = self._source, self._source.top_level(place)
        earlier = [statement for statement in source.module.body if source.order[statement] < source.order[top]]
        imports = [
            previous.body[-1]
            for previous in earlier
            if isinstance(previous, cst.SimpleStatementLine) and isinstance(previous.body[-1], _IMPORTS)
        ]
        # Beside the imports of its kind: the standard library's, Lightning's or another package's.
        is_standard = path.partition(".")[0] in sys.stdlib_module_names
        kinds = [_find_kind(statement, source) for statement in imports]
        kind = "" if is_standard else "lightning" if "lightning" in path else path.partition(".")[0]
        beside = [statement for statement, found in zip(imports, kinds, strict=True) if found == kind]
        anchors = imports if path.startswith(PLACEHOLDER) else beside or imports[: 1 if is_standard else None]
        return self.add(path, anchors[-1] if anchors else top, place, preferred=preferred)

    def add(
        self, path: str, anchor: cst.CSTNode, place: cst.CSTNode, name: str | None = None, preferred: str | None = None
    ) -> str:
        """Import `path` after the import `anchor`. A `name` that is given is kept even if this file does not use it."""
        if name is None:
            for known, binding in self._list_earlier(place):
                if binding.imported == path:
                    return known
        needed = _Needed(
            path,
            name or self.find_free_name(path, preferred),
            name is not None or (place is anchor and isinstance(anchor, _IMPORTS)),
        )
        self._needed[anchor].append(needed)
        return needed.name

    def _list_earlier(self, place: cst.CSTNode) -> Iterator[tuple[str, Binding]]:
        for (_, name), bindings in self._source.bindings.items():
            if (
                bindings[0].imported is not None
                and all(binding.imported == bindings[0].imported for binding in bindings)
                and bindings[0].site not in self._retired
                and self._source.order[bindings[0].site] < self._source.order[place]
                and bindings is self._source.lookup(place, name)
            ):
                yield name, bindings[0]

    def find_free_name(self, path: str, preferred: str | None = None) -> str:
        """Return a name for `path` that the file does not use for anything else."""
        taken = {wanted.name for group in self._needed.values() for wanted in group if wanted.path != path}
        for (scope, name), bindings in self._source.bindings.items():
            others = [binding for binding in bindings if binding.imported != path and binding.site not in self._retired]
            if any(not isinstance(scope, cst.ClassDef) for _ in others):
                taken.add(name)
        name = preferred or path.rpartition(".")[2]
        prefix = "Lightning" if name[0].isupper() else "lightning_"
        while name in taken:
            name = prefix + name
        return name

    def settle(self, used: Collection[str]) -> None:
        """Keep what the rewritten code uses, once in each block."""
        self._retired |= {alias for alias, name in self._retired_if_unused.items() if name not in used}
        seen: set[tuple[cst.CSTNode, str]] = set()
        lines: dict[tuple[cst.CSTNode, str], cst.CSTNode] = {}
        for anchor in sorted(self._needed, key=self._source.order.__getitem__):
            block, kept = self._source.parents[self._source.statement_of(anchor)], []
            block = anchor if isinstance(self._source.parents[anchor], cst.SimpleStatementSuite) else block
            for wanted in self._needed[anchor]:
                if (wanted.name in used or wanted.is_exported) and (block, wanted.name) not in seen:
                    seen.add((block, wanted.name))
                    kept.append(wanted)
            self._needed[anchor] = []
            for wanted in kept:  # Names from one module share a line.
                self._needed[lines.setdefault((block, wanted.path.rpartition(".")[0]), anchor)].append(wanted)

    def rewritten(self, old: cst.BaseSmallStatement, new: cst.BaseSmallStatement) -> list[cst.BaseSmallStatement]:
        if not (isinstance(old, _IMPORTS) and isinstance(new, _IMPORTS)):
            return [new]
        added = _statements(self._needed.get(old, []))
        if isinstance(old.names, cst.ImportStar):
            return added if old.names in self._retired else [new, *added]
        assert not isinstance(new.names, cst.ImportStar)
        kept = [now for before, now in zip(old.names, new.names, strict=True) if before not in self._retired]
        if kept and kept[-1] is not new.names[-1]:
            kept[-1] = kept[-1].with_changes(comma=_closing(kept[-1].comma, new.names[-1].comma))
        return [new.with_changes(names=kept), *added] if kept else added

    def lines_before(self, statement: cst.CSTNode) -> list[cst.SimpleStatementLine]:
        return [cst.SimpleStatementLine([added]) for added in _statements(self._needed.get(statement, []))]


def _find_kind(statement: cst.CSTNode, source: Source) -> str:
    """Return the package that an import starts with: nothing for the standard library, and one for all of Lightning."""
    package = source.code(statement).split()[1].partition(".")[0]
    return "" if package in sys.stdlib_module_names else "lightning" if "lightning" in package else package


def _closing(own: cst.Comma | cst.MaybeSentinel, last: cst.Comma | cst.MaybeSentinel) -> cst.Comma | cst.MaybeSentinel:
    """The comma of a name that has become the last: that of the old last one, unless it carries a comment."""
    space = own.whitespace_after if isinstance(own, cst.Comma) else None
    if not (isinstance(space, cst.ParenthesizedWhitespace) and space.first_line.comment):
        return last
    end = last.whitespace_after if isinstance(last, cst.Comma) else None
    return cst.Comma(whitespace_after=space.with_changes(last_line=getattr(end, "last_line", cst.SimpleWhitespace(""))))


def _statements(needed: Sequence[_Needed]) -> list[cst.BaseSmallStatement]:
    by_module = defaultdict(list)
    for wanted in sorted(needed, key=lambda other: other.path.rpartition(".")):
        module, _, name = wanted.path.rpartition(".")
        by_module[module].append(name if name == wanted.name else f"{name} as {wanted.name}")
    lines = [f"import {name}" for name in by_module.pop("", [])]
    lines += [f"from {module} import {', '.join(names)}" for module, names in by_module.items()]
    return [cst.ensure_type(cst.parse_statement(line), cst.SimpleStatementLine).body[0] for line in lines]
