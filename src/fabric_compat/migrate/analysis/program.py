"""Follow objects through the files of one program: variables, attributes, parameters, returns and imports."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import libcst as cst

from fabric_compat.config.releases import Release
from fabric_compat.migrate.analysis.classes import Classes
from fabric_compat.migrate.analysis.fixpoint import Fixpoint
from fabric_compat.migrate.analysis.names import is_lite_class, is_wrapper_class
from fabric_compat.migrate.analysis.source import Binding, Source, list_targets
from fabric_compat.migrate.analysis.values import (
    NONE,
    NOTHING,
    UNKNOWN,
    CallResult,
    Constant,
    Defined,
    DictValue,
    External,
    Instance,
    LiteMember,
    OwnModule,
    SequenceValue,
    Value,
    Values,
    Wrapped,
    one,
)
from fabric_compat.migrate.editing.calls import NOT_LITERAL, last_name, literal, positions, receiver
from fabric_compat.migrate.helpers.needs import MODULE_NAME
from fabric_compat.migrate.project.modules import Modules

# Methods of a module that return the module.
_RETURN_SELF = frozenset({"cpu", "cuda", "double", "eval", "float", "half", "requires_grad_", "to", "train"})


def union(parts: Iterable[Values]) -> Values:
    return NOTHING.union(*parts)


class Program:
    def __init__(self, sources: Sequence[Source], modules: Modules, release: Release) -> None:
        self.sources, self.modules, self.release = sources, modules, release
        self._by_path = {str(source.document.path): source for source in sources}
        self.nodes: dict[cst.CSTNode, Source] = {}
        for source in sources:
            self.nodes |= dict.fromkeys(source.order, source)
        self._cache = Fixpoint()
        self._returns: dict[cst.CSTNode, list[cst.BaseExpression]] = defaultdict(list)
        for source in sources:
            for statement in source.all(cst.Return):
                self._returns[source.scope_of(statement)] += [statement.value] if statement.value else []
        # Calls by name while it is unknown what they enter, and afterwards by the function that they enter.
        self._open_calls: dict[str, list[cst.Call]] = {}
        self._settled_calls: dict[object, dict[cst.Call, None]] = defaultdict(dict)
        self.classes = Classes(self)

    def source_of(self, node: cst.CSTNode) -> Source:
        return self.nodes[node]

    def parent_of(self, node: cst.CSTNode) -> cst.CSTNode:
        return self.nodes[node].parents[node]

    @cached_property
    def calls(self) -> dict[str, list[cst.Call]]:
        """Every call, by the last name of what it calls."""
        calls = defaultdict(list)
        for source in self.sources:
            for call in source.all(cst.Call):
                calls[last_name(call.func)].append(call)
        return calls

    @cached_property
    def stores(self) -> dict[str, list[cst.Attribute]]:
        """Every attribute that is assigned to, by name."""
        stores = defaultdict(list)
        for source in self.sources:
            holders: list[cst.AssignTarget | cst.AnnAssign] = [
                *source.all(cst.AssignTarget),
                *source.all(cst.AnnAssign),
            ]
            for holder in holders:
                for target in list_targets(holder.target):
                    if isinstance(target, cst.Attribute):
                        stores[target.attr.value].append(target)
        return stores

    def is_lite(self, value: Value) -> bool:
        if isinstance(value, Instance):
            return self.classes.is_lite(value.cls)
        return isinstance(value, CallResult) and is_lite_class(value.path, self.release)

    def values(self, node: cst.BaseExpression | Wrapped) -> Values:
        if (known := self._cache.known.get(node)) is not None:
            return known
        return one(node) if isinstance(node, Wrapped) else self._cache.solve(node, self._evaluate)

    def list_returned(self, function: cst.FunctionDef) -> list[cst.BaseExpression]:
        return self._returns[function]

    def _evaluate(self, node: cst.BaseExpression) -> Values:
        source = self.source_of(node)
        if type(node) is cst.Name and node.value not in ("True", "False", "None"):
            return self.named(node, node.value)
        if type(node) is cst.Attribute:
            return union(self.member(owner, node.attr.value) for owner in self.values(node.value))
        if type(node) is cst.Call:
            return self._evaluate_call(node, source)
        if isinstance(node, (cst.Tuple, cst.List)) and all(
            isinstance(element, cst.Element) for element in node.elements
        ):
            return one(SequenceValue(tuple(element.value for element in node.elements)))
        if (constant := literal(node)) is not NOT_LITERAL:
            return one(Constant(repr(constant)))
        if isinstance(node, cst.IfExp):
            return self.values(node.body) | self.values(node.orelse)
        if isinstance(node, cst.BooleanOperation):
            return (self.values(node.left) - {NONE}) | self.values(node.right)
        if isinstance(node, cst.Dict):
            return one(DictValue(tuple(element.value for element in node.elements)))
        if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
            position = literal(index.value)
            return self._list_contents(node.value, position if isinstance(position, int) else None)
        if isinstance(node, cst.ListComp):
            return one(SequenceValue((node.elt,)))
        if isinstance(node, cst.DictComp):
            return one(DictValue((node.value,)))
        return self.values(node.value) if isinstance(node, cst.NamedExpr) else UNKNOWN

    @cached_property
    def _insertions(self) -> dict[str, list[tuple[cst.BaseExpression, cst.BaseExpression]]]:
        """Each `box[key] = value` and `box.append(value)`, by the box's last name."""
        pairs = [
            (box, append.args[0].value)
            for append in self.calls.get("append", ())
            if append.args and (box := receiver(append))
        ]
        for assignment in (statement for source in self.sources for statement in source.all(cst.Assign)):
            targets = (target.target for target in assignment.targets)
            pairs += [(target.value, assignment.value) for target in targets if isinstance(target, cst.Subscript)]
        insertions = defaultdict(list)
        for box, value in pairs:
            insertions[last_name(box)].append((box, value))
        return insertions

    def _list_contents(self, box: cst.BaseExpression, index: int | None) -> Values:
        """Return what a list or dictionary was made with, and what was put into it later."""
        boxes = self.values(box)
        own = {value for value in boxes if isinstance(value, (SequenceValue, DictValue))}
        insertions = self._insertions.get(last_name(box), ()) if own else ()
        later = union(self.values(value) for other, value in insertions if own & self.values(other))
        return later | self._select_item(boxes - {SequenceValue(()), DictValue(())} if later else boxes, index)

    def _select_item(self, values: Values, index: int | None) -> Values:
        def items(value: Value) -> Values:
            if isinstance(value, DictValue):
                return union(map(self.values, value.entries)) or UNKNOWN
            if not isinstance(value, SequenceValue) or not value.items:
                return UNKNOWN
            is_inside = index is not None and -len(value.items) <= index < len(value.items)
            return self.values(value.items[index or 0]) if is_inside else union(map(self.values, value.items))

        return union(map(items, values))

    def named(self, place: cst.CSTNode, name: str) -> Values:
        source = self.source_of(place)
        if bindings := source.reaching(place, name):
            return union(map(self.bound, bindings))
        return self._in_module(source, name) or one(External(f"builtins.{name}"))

    def _in_module(self, source: Source, name: str) -> Values:
        return self._cache.solve((source, name), lambda key: self._look_up_global(*key))

    def _look_up_global(self, source: Source, name: str) -> Values:
        stars = (self.module_of(binding) for binding in source.bindings.get((source.module, "*"), ()))
        found = union(map(self.bound, source.bindings.get((source.module, name), ())))
        own = (star.source for star in stars if isinstance(star, OwnModule) and star.source)
        return found or union(self._in_module(module, name) for module in own)

    def module_of(self, binding: Binding) -> External | OwnModule:
        """The module that an import starts from: the whole of `import a.b as c`, or `a.b` of `from a.b import c`."""
        source, dotted = self.source_of(binding.site), binding.imported or ""
        if not isinstance(source.parents[binding.site], cst.Import):
            head = dotted.rpartition(".")[0]
            dotted = head if head.strip(".") else f"{head}."
        folder = self.modules.find(source.document.path, dotted)
        if dotted.rpartition(".")[2].startswith(MODULE_NAME):
            return External(MODULE_NAME)
        return External(dotted) if folder is None else self._own_module(folder)

    def _own_module(self, folder: str) -> OwnModule:
        return OwnModule(self._by_path.get(self.modules.file_of(folder) or ""), folder)

    def bound(self, binding: Binding) -> Values:
        return self._cache.solve(binding, self._evaluate_binding)

    def _evaluate_binding(self, binding: Binding) -> Values:
        site = binding.site
        if binding.imported is not None:
            module = self.module_of(binding)
            is_whole = isinstance(self.parent_of(site), cst.Import)
            return one(module) if is_whole else self.member(module, binding.imported.rpartition(".")[2])
        if isinstance(site, (cst.FunctionDef, cst.ClassDef)):
            return one(Defined(site))
        return self._infer_parameter(site) if isinstance(site, cst.Param) else self.assigned(site)

    def assigned(self, target: cst.CSTNode) -> Values:
        parent = self.parent_of(target)
        if isinstance(parent, cst.Element):
            whole = self.parent_of(parent)
            assert isinstance(whole, (cst.Tuple, cst.List))
            is_plain = all(isinstance(element, cst.Element) for element in whole.elements)
            return self._select_item(self.assigned(whole), whole.elements.index(parent) if is_plain else None)
        if isinstance(parent, (cst.For, cst.CompFor)):
            return self._list_contents(parent.iter, None)
        declared = self.annotated(parent.annotation.annotation) if isinstance(parent, cst.AnnAssign) else NOTHING
        statement = self.parent_of(parent) if isinstance(parent, cst.AssignTarget) else parent
        if not isinstance(statement, (cst.Assign, cst.AnnAssign, cst.NamedExpr)):
            return UNKNOWN
        is_decisive = statement.value is None or any(map(self.is_lite, declared))
        return declared if is_decisive or statement.value is None else self.values(statement.value)

    def annotated(self, annotation: cst.BaseExpression) -> Values:
        if isinstance(annotation, cst.BinaryOperation):
            return self.annotated(annotation.left) | self.annotated(annotation.right)
        if isinstance(annotation, cst.Subscript) and last_name(annotation.value) in ("Optional", "Union"):
            return union(
                self.annotated(element.slice.value)
                for element in annotation.slice
                if isinstance(element.slice, cst.Index)
            )
        if isinstance(text := literal(annotation), str):
            first, *rest = text.strip().removeprefix("Optional[").removesuffix("]").removesuffix(" | None").split(".")
            classes = self.named(annotation, first)
            for name in rest:
                classes = union(self.member(cls, name) for cls in classes)
        else:
            classes = self.values(annotation) - {NONE}
        return union(self._instance_of(cls, None) for cls in classes)

    def _instance_of(self, cls: Value, call: cst.Call | None) -> Values:
        if isinstance(cls, Defined) and isinstance(cls.node, cst.ClassDef):
            return one(Instance(cls.node))
        if not isinstance(cls, External):
            return UNKNOWN
        return one(Wrapped("model", None) if is_wrapper_class(cls.path) else CallResult(cls.path, call))

    def member(self, value: Value, name: str) -> Values:
        if isinstance(value, External):
            return one(
                LiteMember(name, False) if is_lite_class(value.path, self.release) else External(f"{value.path}.{name}")
            )
        if isinstance(value, OwnModule):
            inside = os.path.join(value.folder, name)
            found = self._in_module(value.source, name) if value.source else NOTHING
            return found or (one(self._own_module(inside)) if self.modules.has(inside) else UNKNOWN)
        if isinstance(value, Instance) or (isinstance(value, Defined) and isinstance(value.node, cst.ClassDef)):
            return self.classes.member(value, name)
        return one(LiteMember(name)) if self.is_lite(value) else NOTHING if value == NONE else UNKNOWN

    def _evaluate_call(self, call: cst.Call, source: Source) -> Values:
        box = receiver(call) if last_name(call.func) in ("get", "values") else None
        if box is not None and self.values(box) and all(isinstance(value, DictValue) for value in self.values(box)):
            entries = tuple(
                entry for value in self.values(box) if isinstance(value, DictValue) for entry in value.entries
            )
            later = tuple(value for _, value in self._insertions.get(last_name(box), ()))
            items = one(SequenceValue(entries + later))
            return items if last_name(call.func) == "values" else self._select_item(items, None)
        if isinstance(call.func, cst.Attribute) and call.func.attr.value in _RETURN_SELF:
            owners = self.values(call.func.value)
            if owners and all(
                isinstance(owner, (Wrapped, CallResult, Instance)) and not self.is_lite(owner) for owner in owners
            ):
                return owners
        return union(self._result_of(callee, call, source) for callee in self.values(call.func))

    def _result_of(self, function: Value, call: cst.Call, source: Source) -> Values:
        if function == External("builtins.super") and (cls := source.enclosing(call, cst.ClassDef)) is not None:
            return one(Instance(cls, is_super=True))
        if function == External("builtins.dict") and all(arg.keyword for arg in call.args):
            return one(DictValue(tuple(arg.value for arg in call.args)))
        if function in (External("builtins.list"), External("builtins.tuple")) and call.args:
            return (
                frozenset(value for value in self.values(call.args[0].value) if isinstance(value, SequenceValue))
                or UNKNOWN
            )
        if isinstance(function, LiteMember):
            return _evaluate_setup(function.name, call)
        if isinstance(function, Defined) and isinstance(node := function.node, cst.FunctionDef):
            declared = self.annotated(node.returns.annotation) if node.returns else NOTHING
            returns = self.list_returned(node)
            return declared if any(map(self.is_lite, declared)) else union(map(self.values, returns)) or UNKNOWN
        return self._instance_of(function, call)

    def callers(self, function: cst.FunctionDef) -> Iterator[tuple[cst.Call, int]]:
        """Yield each call of the function, with the number of parameters that it supplies implicitly."""
        cls = self.classes.owner(function)
        is_constructor = cls is not None and function.name.value == "__init__"
        subclasses = (
            [subclass.name.value for subclass in self.classes.list_subclasses(cls)] if cls and is_constructor else []
        )
        for call in (call for name in (function.name.value, *subclasses) for call in self._list_calls(name, function)):
            for callee in self.callees(call):
                if callee.node is function:
                    yield call, int(callee.is_bound)

    def _list_calls(self, name: str, function: cst.FunctionDef) -> Iterable[cst.Call]:
        """Return the calls of that name that may enter the function, without those known to enter only others."""
        if name not in self._open_calls:
            self._open_calls[name] = list(self.calls.get(name, ()))
        still_open = []
        for call in self._open_calls[name]:
            if (callees := self._cache.known.get(call.func)) is None or not all(map(_is_function_or_outside, callees)):
                still_open.append(call)
                continue
            for callee in callees:
                self._settled_calls[getattr(callee, "node", None)][call] = None
        self._open_calls[name] = still_open
        return [*(call for call in self._settled_calls[function] if last_name(call.func) == name), *still_open]

    def callees(self, call: cst.Call) -> Iterator[Defined]:
        """The project's functions that the call can enter."""
        for callee in self.values(call.func):
            is_class = isinstance(callee, Defined) and isinstance(callee.node, cst.ClassDef)
            entered = self.classes.member(Instance(callee.node), "__init__") if is_class else [callee]  # type: ignore[union-attr, arg-type]
            yield from (found for found in entered if isinstance(found, Defined))

    def _infer_parameter(self, parameter: cst.Param) -> Values:
        function = self.parent_of(self.parent_of(parameter))
        if not isinstance(function, cst.FunctionDef) or parameter.star in ("*", "**"):
            return UNKNOWN
        order = parameter_order(function)
        is_first = order[:1] == [parameter.name.value]
        if is_first and (selves := self.classes.infer_self(function)):
            return selves
        declared = self.annotated(parameter.annotation.annotation) if parameter.annotation else NOTHING
        if any(self.is_lite(value) or isinstance(value, Wrapped) for value in declared):
            return declared
        given = self._find_launchers(function) if is_first else NOTHING
        for call, supplied in self.callers(function):
            if (index := positions(call, order[supplied:]).get(parameter.name.value)) is not None:
                given |= self.values(call.args[index].value)
            elif any(arg.star for arg in call.args) or parameter.default is None:
                given |= UNKNOWN
            else:
                given |= self.values(parameter.default)
        return given or declared or UNKNOWN

    def arguments_for(self, parameter: cst.Param) -> Iterator[cst.BaseExpression]:
        """Yield what the project's calls pass for the parameter."""
        function = self.parent_of(self.parent_of(parameter))
        if isinstance(function, cst.FunctionDef):
            for call, supplied in self.callers(function):
                if (
                    index := positions(call, parameter_order(function)[supplied:]).get(parameter.name.value)
                ) is not None:
                    yield call.args[index].value

    def _find_launchers(self, function: cst.FunctionDef) -> Values:
        """Return the objects that launch `function`, since `fabric.launch(function)` passes `fabric` first."""
        calls = (call for call in self.calls.get("launch", ()) if call.args)
        owners = (receiver(call) for call in calls if Defined(function) in self.values(call.args[0].value))
        return union(self.values(owner) for owner in owners if owner is not None)


def _is_function_or_outside(value: Value) -> bool:
    return not (isinstance(value, Defined) and isinstance(value.node, cst.ClassDef))


def parameter_order(function: cst.FunctionDef) -> list[str]:
    return [param.name.value for param in (*function.params.posonly_params, *function.params.params)]


def _evaluate_setup(method: str, call: cst.Call) -> Values:
    given = [arg for arg in call.args if last_name(arg.keyword) in ("", "model", "module")]
    inner = [None if arg.star else arg.value for arg in given]
    if method in ("setup", "setup_module"):
        wrapped = [Wrapped("optimizer" if index else "model", argument) for index, argument in enumerate(inner)]
    elif method in ("setup_optimizers", "setup_dataloaders"):
        wrapped = [Wrapped("optimizer" if method == "setup_optimizers" else "loader", argument) for argument in inner]
    else:
        return UNKNOWN
    return one(wrapped[0] if len(wrapped) == 1 and not given[0].star else SequenceValue(tuple(wrapped)))
