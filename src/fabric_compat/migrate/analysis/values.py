"""What an expression can stand for, as far as the source tells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import libcst as cst

from fabric_compat.migrate.analysis.source import Source


@dataclass(frozen=True)
class Unknown:
    pass


@dataclass(frozen=True)
class Constant:
    code: str


@dataclass(frozen=True)
class External:
    """A module, class or function from outside the project."""

    path: str


@dataclass(frozen=True)
class CallResult:
    """What an `External` returned, or what is annotated with one."""

    path: str
    call: cst.Call | None


@dataclass(frozen=True)
class OwnModule:
    """A module or package of the project. `folder` holds its submodules, if it has any."""

    source: Source | None
    folder: str


@dataclass(frozen=True)
class Defined:
    node: cst.ClassDef | cst.FunctionDef
    # Whether a call supplies the first parameter by itself.
    is_bound: bool = False


@dataclass(frozen=True)
class Instance:
    cls: cst.ClassDef
    # For `super()`, lookups start behind the class itself.
    is_super: bool = False


@dataclass(frozen=True)
class LiteMember:
    """An attribute of a Lite object that none of the project's classes defines."""

    name: str
    is_bound: bool = True


@dataclass(frozen=True)
class Wrapped:
    """What `setup` and its relatives returned for `inner`."""

    kind: Literal["model", "optimizer", "loader"]
    inner: cst.BaseExpression | None


@dataclass(frozen=True)
class SequenceValue:
    """A tuple or list: the expression of each item, or the value itself."""

    items: tuple[cst.BaseExpression | Wrapped, ...]


@dataclass(frozen=True)
class DictValue:
    entries: tuple[cst.BaseExpression, ...]


Value = (
    Unknown
    | Constant
    | External
    | CallResult
    | OwnModule
    | Defined
    | Instance
    | LiteMember
    | Wrapped
    | SequenceValue
    | DictValue
)
Values = frozenset[Value]

UNKNOWN: Values = frozenset({Unknown()})
NOTHING: Values = frozenset()
NONE = Constant("None")


def one(value: Value) -> Values:
    return frozenset({value})
