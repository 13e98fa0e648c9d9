"""Write out the helpers that a project needs, and nothing else.

A template is Python in which `old` is the `Release` and `uses` has the features that the project needs. Conditions on
those two are decided here, and their other uses become literals. "1.x" in its text becomes the release's number.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import libcst as cst

from fabric_compat.config.releases import DEFAULT, Release
from fabric_compat.migrate.analysis.triage import HELPERS_HEADER
from fabric_compat.migrate.editing.calls import last_name, walk
from fabric_compat.migrate.helpers.needs import HelperNeeds
from fabric_compat.migrate.helpers.tables import build_tables
from fabric_compat.translate.spec import format_source

_TEMPLATES = ("lite", "flags", "trainer", "module")
_CONSTANTS = ("old", "uses", "tables")
_EMPTY = cst.Module([])
_BLANK = cst.EmptyLine(indent=False)


@dataclass(frozen=True)
class Helpers:
    """Top-level statements by the name that each defines, and the dotted path of each name that they import."""

    definitions: dict[str, cst.BaseStatement]
    imports: dict[str, str]

    def rename(self, names: Mapping[str, str]) -> list[cst.BaseStatement]:
        """Return the definitions, with other names for some of them and of their imports."""
        renamer = _Renamer({old: new for old, new in names.items() if old != new})
        return [_space_out(item.visit(renamer)) for item in self.definitions.values()]


def render_helpers(needs: HelperNeeds, release: Release) -> Helpers:
    """Return the needed definitions, and all that those use."""
    found = Helpers({}, {})
    for module, _, name in sorted(name.rpartition(":") for name in needs.names if ":" in name):
        _collect([name], _read_own_module(module), found)
    if names := [name for name in needs.names if ":" not in name]:
        _collect(names, _specialize_templates(release, needs.features), found)
    # Lightning comes as two packages, and the Trainer's helpers use the one that the program uses.
    paths = found.imports.values()
    if "unified" in needs.features:
        found.imports.update(
            {name: path.replace("pytorch_lightning", "lightning.pytorch") for name, path in found.imports.items()}
        )
    elif any(path.startswith("pytorch_lightning") for path in paths) and "lightning.fabric.Fabric" not in paths:
        found.imports.update(
            {
                name: path.replace("lightning.fabric.utilities", "lightning_fabric.utilities")
                for name, path in found.imports.items()
            }
        )
    return found


def format_module(helpers: Helpers, release: Release) -> str:
    """Return the text of a module with these helpers."""
    sections: dict[bool, list[str]] = {True: [], False: []}
    by_module: dict[str, list[str]] = {}
    for name, path in sorted(helpers.imports.items(), key=lambda item: ("." in item[1], item[1].rpartition("."))):
        module, _, last = path.rpartition(".")
        by_module.setdefault(module or f" {last}", []).append(last if last == name else f"{last} as {name}")
    for module, names in by_module.items():
        line = f"import {names[0]}" if module[0] == " " else f"from {module} import {', '.join(names)}"
        sections[module.strip().partition(".")[0] in sys.stdlib_module_names].append(line + "\n")
    head = (
        f"{HELPERS_HEADER} {name_release(release)} in this project.\n\n"
        '`fabric-compat migrate` wrote this file. It is yours to edit: remove what you do not need any more.\n"""\n'
    )
    imports = "".join("\n" + "".join(lines) for lines in sections.values() if lines)
    return head + imports + "".join(map(_EMPTY.code_for_node, helpers.rename({})))


def name_release(release: Release) -> str:
    return "1.x" if release is DEFAULT else release.name


def _collect(names: Collection[str], source: Helpers, found: Helpers) -> None:
    reached, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += _list_references(source.definitions[name]) if name in source.definitions else ()
    for name in sorted(reached & source.imports.keys()):
        module, _, last = source.imports[name].rpartition(".")
        if module.startswith("fabric_compat."):
            _collect([last], _read_own_module(module), found)
        else:
            found.imports[name] = source.imports[name]
    found.definitions.update({name: item for name, item in source.definitions.items() if name in reached})


def _list_references(node: cst.CSTNode) -> Iterator[str]:
    nodes = list(walk(node))
    labels = {inner.attr for inner in nodes if isinstance(inner, cst.Attribute)}
    labels |= {inner.keyword for inner in nodes if isinstance(inner, cst.Arg) and inner.keyword}
    labels |= {inner.name for inner in nodes if isinstance(inner, cst.FunctionDef)}
    return (inner.value for inner in nodes if isinstance(inner, cst.Name) and inner not in labels)


@cache
def _parse_templates() -> cst.Module:
    paths = [Path(__file__).with_name(f"{name}.py.in") for name in _TEMPLATES]
    return cst.parse_module("".join(path.read_text(encoding="utf-8") for path in paths))


@cache
def _specialize_templates(release: Release, features: frozenset[str]) -> Helpers:
    constants = {"old": release, "uses": _Features(features), "tables": build_tables(release)}
    code = _parse_templates().visit(_Specializer(constants)).code
    return _list_top_level(cst.parse_module(re.sub(r"(?<=Lightning )1\.x", name_release(release), code)))


@cache
def _read_own_module(module: str) -> Helpers:
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None
    return _list_top_level(cst.parse_module(Path(spec.origin).read_text(encoding="utf-8")).visit(_Simplifier()))


def _list_top_level(module: cst.Module) -> Helpers:
    found = Helpers({}, {})
    for statement in module.body:
        first = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else statement
        if isinstance(first, (cst.FunctionDef, cst.ClassDef)):
            found.definitions[first.name.value] = statement
        elif isinstance(first, cst.Assign) and len(first.targets) == 1:  # A chain declares what is defined elsewhere.
            found.definitions[last_name(first.targets[0].target)] = statement
        elif isinstance(first, (cst.Import, cst.ImportFrom)) and not isinstance(first.names, cst.ImportStar):
            origin = first.module if isinstance(first, cst.ImportFrom) else None
            prefix = f"{_EMPTY.code_for_node(origin)}." if origin else ""
            for alias in first.names:
                found.imports[alias.evaluated_alias or alias.evaluated_name] = prefix + alias.evaluated_name
    return found


def _space_out(statement: Any) -> cst.BaseStatement:
    comments = [line for line in statement.leading_lines if line.comment]
    spaced: cst.BaseStatement = statement.with_changes(leading_lines=[_BLANK, _BLANK, *comments])
    return spaced


class _Features:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __getattr__(self, name: str) -> bool:
        return name in self._names


class _Specializer(cst.CSTTransformer):
    """Decide the conditions on the constants, and replace their other uses by literals."""

    def __init__(self, constants: dict[str, object]) -> None:
        self.constants = constants

    def _evaluate(self, node: cst.BaseExpression) -> Callable[[], object] | None:
        """Return a function that computes the expression, if it uses the constants and no other name."""
        names = set(_list_references(node)) - {"None", "True", "False"}
        is_constant = bool(names) and names <= set(_CONSTANTS)
        return (lambda: eval(f"({_EMPTY.code_for_node(node)})", dict(self.constants))) if is_constant else None

    def leave_If(self, original_node: cst.If, updated_node: cst.If) -> Any:
        if (test := self._evaluate(original_node.test)) is None:
            return updated_node
        chosen = updated_node if test() else updated_node.orelse
        if chosen is None:
            return cst.RemoveFromParent()
        body: list[Any] = list(chosen.body.body)
        if not body:
            return cst.RemoveFromParent()
        own = [line for line in body[0].leading_lines if line.comment]
        blank = [line for line in (*original_node.leading_lines, *body[0].leading_lines) if not line.comment][:1]
        comments = [line for line in original_node.leading_lines if line.comment]
        return cst.FlattenSentinel([body[0].with_changes(leading_lines=[*blank, *comments, *own]), *body[1:]])

    def leave_IfExp(self, original_node: cst.IfExp, updated_node: cst.IfExp) -> cst.BaseExpression:
        test = self._evaluate(original_node.test)
        return updated_node if test is None else updated_node.body if test() else updated_node.orelse

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.BaseExpression:
        if not (isinstance(original_node.value, cst.Name) and original_node.value.value == "tables"):
            return updated_node
        value = getattr(self.constants["tables"], original_node.attr.value)
        return cst.parse_expression(_format_table(value))


def _format_table(value: object) -> str:
    line = format_source(value)
    if len(line) <= 80 or not isinstance(value, (dict, list)):
        return line
    if isinstance(value, list):
        return "[\n" + "".join(f"    {format_source(item)},\n" for item in value) + "]"
    return (
        "{\n"
        + "".join(
            f"    {format_source(key)}: {format_source(item).replace(chr(39), chr(34))},\n"
            for key, item in value.items()
        )
        + "}"
    )


class _Simplifier(cst.CSTTransformer):
    """Strip a bridge's code of its registration and its annotations, which would need further imports."""

    def leave_Param(self, original_node: cst.Param, updated_node: cst.Param) -> cst.Param:
        return updated_node.with_changes(annotation=None, equal=cst.MaybeSentinel.DEFAULT)

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> cst.FunctionDef:
        kept = [item for item in updated_node.decorators if not last_name(item.decorator).startswith("bridge_")]
        return updated_node.with_changes(returns=None, decorators=kept)


class _Renamer(cst.CSTTransformer):
    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return updated_node.with_changes(value=self.names.get(original_node.value, original_node.value))

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
        return updated_node.with_changes(attr=original_node.attr)

    def leave_Arg(self, original_node: cst.Arg, updated_node: cst.Arg) -> cst.Arg:
        return updated_node.with_changes(keyword=original_node.keyword)
