"""The model's wrapper: `.module`, the model's own methods and attributes, and the keys of its state."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rule
from fabric_compat.migrate.analysis.values import CallResult, Defined, Instance, Value
from fabric_compat.migrate.editing.calls import last_name, literal, make_attribute, make_call, receiver
from fabric_compat.migrate.editing.editor import Editor

# What the wrapper has itself. A test compares this with torch and Fabric.
WRAPPER_METHODS = frozenset(
    """add_module apply bfloat16 buffers children compile cpu cuda double eval extra_repr float forward get_buffer
    get_extra_state get_parameter get_submodule half ipu load_state_dict mark_forward_method module modules mtia
    named_buffers named_children named_modules named_parameters parameters requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train type xpu zero_grad""".split()  # noqa: SIM905
)
_TORCHS_PRIVATE = ("_apply", "_forward_module", "_get_name", "_named_members", "_original_module")
_PREFIX = re.compile(r"(?<![\w])(_module|_forward_module|_original_module)\.")
_NAMED = ("named_buffers", "named_modules", "named_parameters", "state_dict")
_NO_PREFIX = "the keys without a prefix, and `_forward_module.` in the names of parameters"


def _is_ever_wrapped(context: Context) -> bool:
    return any(job.is_wrapped for job in context.facts.jobs)


def _models(node: cst.BaseExpression, context: Context) -> list[Value | None]:
    """What is inside the wrappers that `node` can be."""
    return [
        value
        for wrapped in context.wrapped(node, "model")
        for value in (context.values(wrapped.inner) if wrapped.inner else [None])
    ]


@rule(cst.Attribute, "module", "_module")
def module_is_ddp(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    """In 1.5 and 1.6, `.module` was torch's DDP wrapper where there was one."""
    name = node.attr.value
    if (
        name not in ("module", "_module")
        or not context.release.module_is_ddp_wrapper
        or not context.wrapped(node.value, "model")
    ):
        return
    parent = context.source.parents[node]
    after = parent.attr.value if isinstance(parent, cst.Attribute) else None
    call = context.source.parents[parent]
    if after == "module" and isinstance(parent, cst.Attribute):
        yield context.finding(parent, "FC520", "`.module`", change_node(node, lambda new: new.value))
    elif not _is_ever_wrapped(context) and name == "module":
        return
    elif after == "no_sync" and isinstance(call, cst.Call) and (lite := context.find_lite_name(node)):
        new = make_call(f"{lite}.no_backward_sync", node.value)
        yield context.finding(call, "FC520", f"`{context.snippet(new)}`", change_node(call, lambda _: new))
    elif context.is_wrapped(node.value, "model"):
        fix = change_node(node, lambda new: new.with_changes(attr=cst.Name("_forward_module")))
        yield context.finding(node, "FC520", "`._forward_module` for that, or `.module` for your model", fix)
    else:
        yield context.finding(node, "FC520", "`._forward_module` for that, if this is the result of `setup`")


@rule(cst.Attribute, "module")
def module_of_module(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    """After 1.6, `.module.module` fails unless the model has a `module` of its own, so it is left to the user."""
    inner = node.value
    if context.release.module_is_ddp_wrapper or not isinstance(inner, cst.Attribute):
        return
    if node.attr.value == inner.attr.value == "module" and context.wrapped(inner.value, "model"):
        yield context.finding(node, "FC520", "`.module` unless your model has a `module` of its own, or select 1.6")


@rule(cst.Attribute)
def other_methods(function: cst.Attribute, context: Context) -> Iterator[Finding]:
    """Report calls of a model's own methods.

    `mark_forward_method` would add casts, gradient averaging and a collective.
    """
    name, models = function.attr.value, _models(function.value, context)
    if not models or name in WRAPPER_METHODS or name.startswith(("register_", "__")):
        return
    members = [context.program.member(model, name) for model in models if isinstance(model, Instance)]
    is_own_method = any(isinstance(one, Defined) and one.is_bound for member in members for one in member)
    is_called = getattr(context.source.parents[function], "func", None) is function
    if context.release.model_attributes == "hidden" or not (
        is_own_method or (is_called and name not in _TORCHS_PRIVATE)
    ):
        return
    if last_name(context.source.parents[context.source.parents[function]]) == "mark_forward_method":
        return
    is_layer = len(members) == len(models) and all(
        member and all(isinstance(one, (CallResult, Instance)) for one in member) for member in members
    )
    marks = (call for call in context.facts.calls("mark_forward_method") if call.args)
    if (
        is_layer
        or not _is_ever_wrapped(context)
        or any(name in (literal(mark.args[0].value), last_name(mark.args[0].value)) for mark in marks)
    ):
        return

    def fix(editor: Editor) -> None:
        editor.change(function, lambda new: new.with_changes(value=make_attribute(new.value, "module")))

    advice = f'`.module.{name}(...)` for the old plain call, or `mark_forward_method("{name}")` to train through it'
    yield context.finding(function, "FC521", advice, fix if context.is_wrapped(function.value, "model") else None)


@rule(cst.AssignTarget)
def attribute_assignment(assignment: cst.AssignTarget, context: Context) -> Iterator[Finding]:
    target = assignment.target
    if isinstance(target, cst.Attribute) and (models := _models(target.value, context)):
        is_known = all(isinstance(model, Instance) for model in models)
        reads = (
            attribute
            for source in context.program.sources
            for attribute in source.all(cst.Attribute)
            if attribute.attr.value == target.attr.value
        )
        if not is_known or any(not context.values(read.value).isdisjoint(models) for read in reads):
            yield context.finding(target, "FC522", "a variable of your own if the model must not see it")


@rule(cst.Call, "load_state_dict", *_NAMED)
def keys(call: cst.Call, context: Context) -> Iterator[Finding]:
    name, owner = last_name(call.func), receiver(call)
    if not context.release.state_dict_prefix or not context.wrapped(owner, "model"):
        return
    if (
        name == "load_state_dict"
        and call.args
        and not call.args[0].star
        and last_name(call.args[0].value) != "without_wrapper_prefix"
        and (
            last_name(call.args[0].value) != "state_dict"
            or type(call.args[0].value) is not cst.Call
            or _reads_keys(context)
        )
    ):
        state = call.args[0].value

        def fix(editor: Editor) -> None:
            helper = editor.helper("without_wrapper_prefix", call)
            editor.change(state, lambda new: make_call(helper, new))

        yield context.finding(call, "FC523", "the helper `without_wrapper_prefix`, to read old files", fix)
    elif (
        owner
        and _has_prefix(call, context)
        and (_reads_keys(context) if name == "state_dict" else _shows_keys(call, context))
    ):

        def keep_prefix(editor: Editor) -> None:
            helper = editor.helper("with_wrapper_prefix", call)
            editor.change(owner, lambda new: make_call(helper, new))

        is_certain = context.is_wrapped(owner, "model")
        advice = "the helper `with_wrapper_prefix`" if is_certain else _NO_PREFIX
        yield context.finding(call, "FC523", advice, keep_prefix if is_certain else None)


def _has_prefix(call: cst.Call, context: Context) -> bool:
    name = last_name(call.func)
    is_named = name == "state_dict" or (name in _NAMED and context.release.module_is_ddp_wrapper)
    return is_named and bool(context.wrapped(receiver(call), "model"))


def _reads_keys(context: Context) -> bool:
    """Return whether the program looks at the keys of a state anywhere, so that it has to keep the old ones."""

    def search() -> bool:
        calls = [call for call in context.facts.calls("state_dict") if _has_prefix(call, context)]
        strings = (
            string
            for source in context.program.sources
            for string in source.all(cst.SimpleString)
            if "module." in string.value and not source.is_in_helper(string)
        )
        return any(map(_is_key, strings)) or any(
            _shows_keys(call, replace(context, source=context.program.source_of(call))) for call in calls
        )

    return context.facts.remember(_reads_keys, search)


def _is_key(string: cst.SimpleString) -> bool:
    text = literal(string)
    return isinstance(text, str) and " " not in text and _PREFIX.search(text) is not None


def _shows_keys(call: cst.Call, context: Context) -> bool:
    """Whether the keys are looked at, not only stored. Names that are only searched for a word work either way."""
    parent = context.source.parents[call]
    if isinstance(parent, cst.Assign) and isinstance(name := parent.targets[0].target, cst.Name):
        uses = (other for other in context.source.all(cst.Name) if other.value == name.value and other is not name)
        return any(
            _is_opened(use, context) for use in uses if context.source.scope_of(use) is context.source.scope_of(call)
        )
    if isinstance(parent, (cst.For, cst.CompFor)) and isinstance(parent.target, cst.Tuple):
        key = last_name(parent.target.elements[0].value)
        loop = context.source.code(parent if isinstance(parent, cst.For) else context.source.parents[parent])
        return len(re.findall(rf"\b{key}\b", loop)) > 1 + len(re.findall(rf" in {key}\b|\b{key}\.endswith", loop))
    return _is_opened(call, context)


def _is_opened(node: cst.BaseExpression, context: Context) -> bool:
    parent = context.source.parents[node]
    is_listed = isinstance(parent, cst.Arg) and last_name(context.source.parents[parent]) in (
        "dict",
        "list",
        "set",
        "sorted",
    )
    return (
        is_listed or isinstance(parent, (cst.For, cst.CompFor, cst.Subscript)) or last_name(parent) in ("items", "keys")
    )
