"""The imports that an edit adds and removes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from fabric_compat.migrate.analysis.source import Binding, Source

_IMPORTS = (cst.Import, cst.ImportFrom)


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

    def retire_if_unused(self, alias: cst.CSTNode, name: str) -> None:
        self._retired_if_unused[alias] = name

    def name_for(self, path: str, place: cst.CSTNode) -> str:
        """Return the name by which code at `place` can use `path`, and import it at the top of the file if need be."""
        source, top = self._source, self._source.top_level(place)
        earlier = [statement for statement in source.module.body if source.order[statement] < source.order[top]]
        imports = [
            previous.body[-1]
            for previous in earlier
            if isinstance(previous, cst.SimpleStatementLine) and isinstance(previous.body[-1], _IMPORTS)
        ]
        # Beside the imports of its kind: Lightning's, or the plain ones at the top.
        is_plain = "." not in path
        beside = [
            statement
            for statement in imports
            if (isinstance(statement, cst.Import) if is_plain else "lightning" in source.code(statement))
        ]
        anchors = beside[: 1 if is_plain else None] or imports
        return self.add(path, anchors[-1] if anchors else top, place)

    def add(self, path: str, anchor: cst.CSTNode, place: cst.CSTNode, name: str | None = None) -> str:
        """Import `path` after the import `anchor`. A `name` that is given is kept even if this file does not use it."""
        if name is None:
            for known, binding in self._visible(place):
                if binding.imported == path and self._source.order[binding.site] < self._source.order[place]:
                    return known
        needed = _Needed(path, name or self._free_name(path), name is not None or place is anchor)
        self._needed[anchor].append(needed)
        return needed.name

    def _visible(self, place: cst.CSTNode) -> Iterator[tuple[str, Binding]]:
        for (_, name), bindings in self._source.bindings.items():
            if (
                len(bindings) == 1
                and bindings[0].site not in self._retired
                and bindings is self._source.lookup(place, name)
            ):
                yield name, bindings[0]

    def _free_name(self, path: str) -> str:
        taken = {wanted.name for group in self._needed.values() for wanted in group if wanted.path != path}
        for (scope, name), bindings in self._source.bindings.items():
            others = [binding for binding in bindings if binding.imported != path and binding.site not in self._retired]
            if any(not isinstance(scope, cst.ClassDef) for _ in others):
                taken.add(name)
        name = path.rpartition(".")[2]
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
