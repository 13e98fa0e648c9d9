"""The project's classes: what they inherit from, and what their attributes hold."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import libcst as cst

from fabric_compat.config.releases import Release
from fabric_compat.migrate.analysis.names import is_lite_class
from fabric_compat.migrate.analysis.source import Binding, Source
from fabric_compat.migrate.analysis.values import (
    NOTHING,
    UNKNOWN,
    Defined,
    External,
    Instance,
    LiteMember,
    Value,
    Values,
    one,
)
from fabric_compat.migrate.editing.calls import last_name

Base = cst.ClassDef | str


class ProgramView(Protocol):
    """What `Classes` asks of the `Program` that owns it. The two call each other, as classes and values do."""

    sources: Sequence[Source]
    release: Release

    @property
    def stores(self) -> dict[str, list[cst.Attribute]]: ...
    def source_of(self, node: cst.CSTNode) -> Source: ...
    def values(self, node: cst.BaseExpression) -> Values: ...
    def assigned(self, target: cst.CSTNode) -> Values: ...
    def bound(self, binding: Binding) -> Values: ...
    def list_returned(self, function: cst.FunctionDef) -> list[cst.BaseExpression]: ...


class Classes:
    def __init__(self, program: ProgramView) -> None:
        self._program = program
        self._lineages: dict[cst.ClassDef, list[Base]] = {}
        self._subclasses: dict[Base, list[cst.ClassDef]] | None = None
        self._is_lite: dict[cst.ClassDef, bool] = {}

    @cached_property
    def all(self) -> list[cst.ClassDef]:
        return [node for source in self._program.sources for node in source.all(cst.ClassDef)]

    def lineage(self, cls: cst.ClassDef) -> list[Base]:
        """Return the class and its bases in lookup order. A base from outside the project is its dotted name."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]
            found: list[Base] = [cls]
            for value in (value for base in cls.bases for value in self._program.values(base.value)):
                if isinstance(value, External):
                    found.append(value.path)
                elif isinstance(value, Defined) and isinstance(value.node, cst.ClassDef) and value.node is not cls:
                    found += self.lineage(value.node)
            self._lineages[cls] = list(reversed(dict.fromkeys(reversed(found))))
        return self._lineages[cls]

    def outside_bases(self, cls: cst.ClassDef) -> list[str]:
        return [base for base in self.lineage(cls) if isinstance(base, str)]

    def is_lite(self, cls: cst.ClassDef) -> bool:
        if cls not in self._is_lite:
            self._is_lite[cls] = any(is_lite_class(base, self._program.release) for base in self.outside_bases(cls))
        return self._is_lite[cls]

    def list_subclasses(self, cls: cst.ClassDef) -> list[cst.ClassDef]:
        """Return the class and all that inherit from it."""
        if self._subclasses is None:
            self._subclasses = {}  # A base that is computed from a method's `self` adds nothing.
            found: dict[Base, list[cst.ClassDef]] = {}
            for subclass in self.all:
                for base in self.lineage(subclass):
                    found.setdefault(base, []).append(subclass)
            self._subclasses = found
        return list(self._subclasses.get(cls, [cls]))

    def owner(self, function: cst.FunctionDef) -> cst.ClassDef | None:
        scope = self._program.source_of(function).scope_of(function)
        return scope if isinstance(scope, cst.ClassDef) else None

    def infer_self(self, function: cst.FunctionDef) -> Values:
        """Return what the first parameter of a method can be."""
        cls = self.owner(function)
        if cls is None or _is_decorated(function, "staticmethod"):
            return NOTHING
        subclasses = self.list_subclasses(cls)
        if not self.is_lite(cls) and any(map(self.is_lite, subclasses)):
            subclasses.remove(cls)  # A mixin, which is nothing by itself.
        return frozenset(map(Defined if _is_decorated(function, "classmethod") else Instance, subclasses))

    def defines(self, cls: cst.ClassDef, name: str) -> bool:
        """Whether the project gives the class an attribute of that name."""
        own = [base for base in self.lineage(cls) if isinstance(base, cst.ClassDef)]
        is_in_body = any(self._program.source_of(base).bindings.get((base, name)) for base in own)
        return is_in_body or bool(self._stores(cls, name))

    def _stores(self, cls: cst.ClassDef, name: str) -> list[cst.Attribute]:
        program = self._program
        return [target for target in program.stores.get(name, ()) if Instance(cls) in program.values(target.value)]

    def member(self, value: Instance | Defined, name: str) -> Values:
        program = self._program
        cls = value.cls if isinstance(value, Instance) else value.node
        assert isinstance(cls, cst.ClassDef)
        is_super = isinstance(value, Instance) and value.is_super
        stores = self._stores(cls, name) if value == Instance(cls) else []
        stored = NOTHING.union(*map(program.assigned, stores))
        for base in self.lineage(cls)[is_super:]:
            if isinstance(base, cst.ClassDef):
                if bindings := program.source_of(base).bindings.get((base, name)):
                    found = (
                        self._bind_member(value, member) for binding in bindings for member in program.bound(binding)
                    )
                    return stored.union(*found)
                if name == "__init__" and _is_decorated(base, "dataclass", "define", "attrs", "s"):
                    break  # It is generated from the fields.
            elif is_lite_class(base, program.release):
                if name in LITE_MEMBERS and not stores:
                    return one(LiteMember(name, isinstance(value, Instance)))
            elif name == "__init__" and not base.startswith(("abc.", "typing.", "builtins.object")):
                break
        is_lites = not stores and name.startswith("_") and name != "__init__" and self.is_lite(cls)
        return one(LiteMember(name)) if is_lites else stored or UNKNOWN

    def _bind_member(self, holder: Instance | Defined, value: Value) -> Values:
        """Return what `value`, which is found in a class's body, becomes as an attribute of `holder`."""
        if not (isinstance(value, Defined) and isinstance(function := value.node, cst.FunctionDef)):
            return one(value)
        if _is_decorated(function, "property", "cached_property"):
            return NOTHING.union(*map(self._program.values, self._program.list_returned(function)))
        if _is_decorated(function, "setter"):
            return NOTHING
        is_bound = isinstance(holder, Instance) or _is_decorated(function, "classmethod")
        return one(Defined(function, is_bound and not _is_decorated(function, "staticmethod")))


def _is_decorated(function: cst.FunctionDef | cst.ClassDef, *names: str) -> bool:
    return any(last_name(decorator.decorator) in names for decorator in function.decorators)


LITE_MEMBERS = frozenset(
    """__init__ all_gather autocast backward barrier broadcast device global_rank is_global_zero launch load local_rank
    no_backward_sync node_rank print run save seed_everything setup setup_dataloaders setup_module setup_optimizers
    sharded_model strategy to_device world_size""".split()  # noqa: SIM905
)
