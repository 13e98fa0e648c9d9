"""Turn arguments in source code into values that the run-time translation accepts."""

from __future__ import annotations

import ast
from dataclasses import dataclass, fields
from datetime import timedelta
from types import SimpleNamespace

import libcst as cst

from fabric_compat.legacy.removed_class import RemovedClass, fits_parameter
from fabric_compat.migrate.analysis.names import find_removed_class, is_lite_class, is_named_fabric
from fabric_compat.migrate.analysis.program import Program
from fabric_compat.migrate.analysis.values import (
    CallResult,
    Constant,
    Defined,
    External,
    Instance,
    LiteMember,
    SequenceValue,
    Value,
)
from fabric_compat.migrate.editing.calls import NOT_LITERAL, is_starred, last_name, literal, positions
from fabric_compat.translate.result import LegacyArguments

FLAGS = tuple(field.name for field in fields(LegacyArguments) if field.name != "notes")
_FLAGS_OF_FABRIC = (*FLAGS[:6], "callbacks", "loggers")


class Opaque:
    """An expression that only the running program can evaluate. It prints as its code."""

    def __init__(self, code: str) -> None:
        self.__name__ = code


@dataclass(frozen=True)
class Construction:
    """A call that reaches Lite's own constructor."""

    call: cst.Call
    order: tuple[str, ...]
    # 1 for `LightningLite.__init__(self, ...)`.
    skip: int
    # Whether the class is called `Fabric`, which it also is after a migration.
    is_named_fabric: bool

    @property
    def positions(self) -> dict[str, int]:
        return positions(self.call, self.order, self.skip)

    @property
    def given(self) -> dict[str, cst.BaseExpression]:
        return {name: self.call.args[index].value for name, index in self.positions.items()}


def construction(call: cst.Call, program: Program) -> Construction | None:
    callees = program.values(call.func)
    if not callees or not all(constructs(callee, program) for callee in callees):
        return None
    cls = program.source_of(call).enclosing(call, cst.ClassDef) if last_name(call.func) == "__init__" else None
    classes = [callee.node for callee in callees if isinstance(callee, Defined)] or ([cls] if cls else [])
    paths = [callee.path for callee in callees if isinstance(callee, External)]
    paths += [path for cls in classes for path in program.classes.outside_bases(cls)]  # type: ignore[arg-type]
    named = any(map(is_named_fabric, paths))
    return Construction(
        call, _FLAGS_OF_FABRIC if named else FLAGS, int(LiteMember("__init__", False) in callees), named
    )


def constructs(callee: Value, program: Program) -> bool:
    if isinstance(callee, Defined) and isinstance(callee.node, cst.ClassDef):
        return program.classes.member(Instance(callee.node), "__init__") == {LiteMember("__init__")}
    if isinstance(callee, External):
        return is_lite_class(callee.path, program.release)
    return isinstance(callee, LiteMember) and callee.name == "__init__"


def match_parameters(call: cst.Call, cls: type[RemovedClass], program: Program) -> dict[int, str]:
    """Return the parameter for each argument of a removed class's call. Raises if the releases disagree."""
    plain = [literal(arg.value) for arg in call.args if not arg.keyword and not arg.star]
    if any(arg.star == "*" for arg in call.args):
        raise TypeError("pass its arguments by keyword")
    placeholders = [_make_placeholder(arg.value, program) for arg in call.args[: len(plain)]]
    is_known = [value is not NOT_LITERAL for value in placeholders]
    orders = {
        tuple(order[: len(plain)])
        for order in cls._signatures
        if len(order) >= len(plain)
        and all(
            fits_parameter(name, value)
            for name, value, known in zip(order, placeholders, is_known, strict=False)
            if known
        )
    }
    # Where the position holds None, it does not matter whose it is.
    readings = {tuple(name for name, value in zip(order, plain, strict=True) if value is not None) for order in orders}
    if len(readings) != 1:
        raise TypeError("the releases order its arguments differently, so pass them by keyword")
    named = {index: arg.keyword.value for index, arg in enumerate(call.args) if arg.keyword}
    return dict(enumerate(min(orders))) | {index: cls._renamed.get(name, name) for index, name in named.items()}


def _make_placeholder(node: cst.BaseExpression, program: Program) -> object:
    """Return a value of the argument's type, by which the signatures are told apart."""
    if isinstance(node, cst.BinaryOperation):
        return _make_placeholder(node.left, program)
    values = program.values(node)
    if isinstance(node, (cst.List, cst.ListComp)) or all(isinstance(value, SequenceValue) for value in values):
        return []
    paths = [value.path for value in values if isinstance(value, CallResult)]
    paths += [
        path for value in values if isinstance(value, Instance) for path in program.classes.outside_bases(value.cls)
    ]
    if any(path.endswith("timedelta") for path in paths):
        return timedelta()
    if any(path.endswith("CheckpointIO") for path in paths):
        return SimpleNamespace(save_checkpoint=None)
    return object() if any("lightning" in path for path in paths) else literal(node)


def build_removed_object(call: cst.Call, cls: type[RemovedClass], program: Program) -> RemovedClass:
    """Return the object that the call would make, without the arguments behind a `**`."""
    given = {
        name: _evaluate_argument(name, call.args[index].value, program)
        for index, name in match_parameters(call, cls, program).items()
    }
    if is_starred(call) and cls._required:
        raise TypeError("write out the arguments behind the `**`")
    return cls(**{name: value for name, value in given.items() if value is not None})


def _evaluate_argument(name: str, node: cst.BaseExpression, program: Program) -> object:
    if (value := literal(node)) is not NOT_LITERAL:
        return value
    if name in ("accelerator", "precision_plugin"):
        made = [value for value in program.values(node) if isinstance(value, CallResult) and value.call]
        cls = find_removed_class(made[0].path) if made else None
        return build_removed_object(made[0].call, cls, program) if cls and made[0].call else None
    if name == "device" and isinstance(node, cst.Call) and last_name(node) == "device" and len(node.args) == 1:
        return _evaluate_argument(name, node.args[0].value, program)
    if name == "parallel_devices":
        return None
    if name == "precision":
        raise TypeError('its precision is only known at run time, where Fabric needs a name such as "bf16-mixed"')
    return Opaque(program.source_of(node).code(node))


def constant(value: Value) -> object:
    return ast.literal_eval(value.code) if isinstance(value, Constant) else NOT_LITERAL
