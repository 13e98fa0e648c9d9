"""Rules for `save` and `load`. Fabric's swap the arguments, end in a barrier, convert the content and limit pickles."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rewrite_keywords, rule
from fabric_compat.migrate.analysis.reach import is_reached_by_all
from fabric_compat.migrate.analysis.values import (
    UNKNOWN,
    CallResult,
    Constant,
    DictValue,
    External,
    Instance,
    LiteMember,
    SequenceValue,
    Value,
    Wrapped,
)
from fabric_compat.migrate.editing.calls import (
    arguments,
    is_starred,
    keyword,
    last_name,
    make_attribute,
    positions,
    receiver,
    with_arguments,
    with_keywords,
)
from fabric_compat.migrate.editing.editor import Editor

_ORDERS = {"save": ("content", "filepath"), "load": ("filepath",)}
_PLAIN_FORMS = (cst.BinaryOperation, cst.BaseComp, cst.BaseString, cst.Comparison)
_PLAIN_CALLS = ("dict", "float", "int", "item", "len", "list", "state_dict", "str", "tensor", "tolist", "vars")
_PLAIN_NAME = re.compile(r"(?i)(\w+_)?(acc|accuracy|args|best|epochs?|i|idx|iter|iteration|loss|losses|lr|seed|steps?)")
_PATH_NAME = re.compile(r"(?i)(path|file|filename|join|dir)$")
_STATEFUL_PACKAGES = ("torch.nn", "torch.optim", "torch.cuda.amp", "torch.amp", "torchmetrics")
# The modules whose state needs the `_metadata` that Fabric drops from a bare `state_dict`.
_VERSIONED = r"spectral_norm|quantiz|_version\b|_metadata"


@rule(cst.Call, *_ORDERS)
def save_and_load(call: cst.Call, context: Context) -> Iterator[Finding]:
    method = next((name for name in _ORDERS if context.is_member(call.func, name)), None)
    if method is None or any(last_name(arg.keyword) in ("path", "state", "weights_only") for arg in call.args):
        return
    skip = int(LiteMember(method, False) in context.values(call.func))
    places = positions(call, _ORDERS[method], skip)
    if is_starred(call) or sorted(places) != sorted(_ORDERS[method]) or receiver(call) is None:
        yield context.finding(
            call, "FC505", "write `save(path=..., state=...)` or `load(path)`, and call it on every rank."
        )
    else:
        yield (_save if method == "save" else _load)(call, places, skip, context)


def _owner(call: cst.Call, skip: int, context: Context) -> cst.BaseExpression:
    """The Lite object, also behind `super()` and in `LightningLite.save(self, ...)`."""
    owner = call.args[0].value if skip else receiver(call)
    assert owner is not None
    return cst.Name(context.find_lite_name(call) or "self") if last_name(owner) == "super" else owner


def _save(call: cst.Call, places: dict[str, int], skip: int, context: Context) -> Finding:
    content, path = places["content"], places["filepath"]
    is_uniform = is_reached_by_all(call, context)
    if is_uniform and _is_stored_alike(call.args[content].value, context):

        def swapped(new: cst.Call) -> cst.Call:
            first, second = new.args[skip:]
            given = [keyword("path", new.args[path].value, first), keyword("state", new.args[content].value, second)]
            return new.with_changes(args=[*new.args[:skip], *given])

        return context.finding(call, "FC510", "`save(path=..., state=...)`", change_node(call, swapped))

    def fix(editor: Editor) -> None:
        helper, owner = cst.Name(editor.helper("save_on_rank_zero", call)), _owner(call, skip, context)
        editor.change(
            call, lambda new: with_arguments(new, [cst.Arg(owner), *new.args[skip:]]).with_changes(func=helper)
        )

    return context.finding(call, "FC512" if is_uniform else "FC511", "the helper `save_on_rank_zero`", fix)


def _is_stored_alike(content: cst.BaseExpression, context: Context) -> bool:
    """Whether it is a dictionary in which Fabric would replace nothing by its `state_dict()`."""
    if last_name(content) == "state_dict" and isinstance(content, cst.Call):
        return not context.facts.mentions(_VERSIONED)
    values = context.values(content)
    if not values or not all(isinstance(value, DictValue) for value in values):
        return False
    entries = [entry for value in values if isinstance(value, DictValue) for entry in value.entries]
    is_added_to = isinstance(content, cst.Name) and re.search(
        rf"\b{content.value}(\[.*\] *=|\.update)", context.source.document.code
    )
    return not is_added_to and not any(_may_have_state(entry, context) for entry in entries)


def _may_have_state(node: cst.BaseExpression, context: Context) -> bool:
    """Return whether the value may have a `state_dict`. It may unless its form, origin or name shows plain data."""
    if isinstance(node, _PLAIN_FORMS) or (isinstance(node, cst.Call) and last_name(node) in _PLAIN_CALLS):
        return False
    values = context.values(node)
    if all(isinstance(value, (Constant, SequenceValue, DictValue)) for value in values):
        return False
    is_object = any(
        isinstance(value, (Wrapped, Instance))
        or (isinstance(value, CallResult) and value.path.startswith(_STATEFUL_PACKAGES))
        for value in values
    )
    return is_object or not _PLAIN_NAME.fullmatch(last_name(node))


def _load(call: cst.Call, places: dict[str, int], skip: int, context: Context) -> Finding:
    # An old `CheckpointIO` cannot take `weights_only`, which `Fabric.load` always passes.
    trust = {} if context.facts.has_own_checkpoint_io else {"weights_only": "False"}
    names: dict[int, str | None] = {places["filepath"]: "path"} if call.args[places["filepath"]].keyword else {}
    if trust and is_reached_by_all(call, context):
        fix = rewrite_keywords(call, names, trust)
        return context.finding(call, "FC513", "`weights_only=False`, if you trust the file", fix)

    def alone(new: cst.Call) -> cst.Call:
        new = with_keywords(new, {**names, **dict.fromkeys(range(skip))}, trust)
        return new.with_changes(
            func=make_attribute(_owner(call, skip, context), "strategy.checkpoint_io.load_checkpoint")
        )

    return context.finding(call, "FC511", "`strategy.checkpoint_io.load_checkpoint(...)`", change_node(call, alone))


@rule(cst.Call, "load", programs="old")
def torch_load(call: cst.Call, context: Context) -> Iterator[Finding]:
    is_plain = not is_starred(call) and all(last_name(arg.keyword) != "weights_only" for arg in call.args)
    if is_plain and context.paths(call.func) == ["torch.load"] and len(call.args) - len(arguments(call)) < 3:
        fix = rewrite_keywords(call, {}, {"weights_only": "False"})
        yield context.finding(call, "FC513", "`weights_only=False`, if you trust the file", fix)


@rule(cst.Attribute, *_ORDERS)
def perhaps_lite(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    """Report `save` or `load` on an object that may be a Lite, and Lite's own methods when they are not called."""
    if (name := node.attr.value) not in _ORDERS:
        return
    values, parent = context.values(node), context.source.parents[node]
    call = parent if isinstance(parent, cst.Call) and parent.func is node else None
    if call is not None and (
        context.is_member(node, name)
        or any(last_name(arg.keyword) in ("path", "state", "weights_only") for arg in call.args)
    ):
        return
    is_unfollowed = call is not None and _has_lites_arguments(call, name) and _may_be_lite(node.value, context)
    if is_unfollowed or any(isinstance(value, LiteMember) for value in values):
        yield context.finding(
            node, "FC514", "an annotation such as `lite: LightningLite` and migrate again, or rewrite it"
        )


def _has_lites_arguments(call: cst.Call, method: str) -> bool:
    if is_starred(call):
        return True
    given = arguments(call, _ORDERS[method])
    starts_with_path = isinstance(given.get("content"), cst.BaseString) or _PATH_NAME.search(
        last_name(given.get("content"))
    )
    return len(call.args) == len(given) and sorted(given) == sorted(_ORDERS[method]) and not starts_with_path


def _may_be_lite(node: cst.BaseExpression, context: Context) -> bool:
    """Return whether the analysis has lost track of the object, so that it cannot rule out a Lite."""
    values = context.values(node)
    if values and values.isdisjoint(UNKNOWN) and not any(map(_is_untyped, values)):
        return False
    if re.search("(?i)lite|fabric", last_name(node)) or context.facts.lite_escapes:
        return True
    # What a library made, and whatever is taken from that, is no Lite unless the program has handed one over.
    while isinstance(node, (cst.Attribute, cst.Subscript, cst.Call)):
        node = node.func if isinstance(node, cst.Call) else node.value
        if (values := context.values(node)) and all(isinstance(value, (CallResult, External)) for value in values):
            return any(map(_is_untyped, values))
    return True


def _is_untyped(value: Value) -> bool:
    return getattr(value, "path", "") in ("builtins.getattr", "builtins.next", "builtins.object", "typing.Any")
