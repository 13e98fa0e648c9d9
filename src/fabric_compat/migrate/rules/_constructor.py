"""The constructor's arguments: positions, `None`, `gpus`, `tpu_cores`, precision values and the changed defaults."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import libcst as cst

from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.arguments import FLAGS, Construction, build_removed_object, constructs
from fabric_compat.migrate.analysis.facts import FLAGS_HELPER, HARMLESS_CALLS
from fabric_compat.migrate.analysis.floats import find_cast
from fabric_compat.migrate.analysis.names import find_removed_class, is_in_fabric
from fabric_compat.migrate.analysis.values import CallResult, Instance
from fabric_compat.migrate.editing.calls import NOT_LITERAL, is_starred, last_name, literal, with_keywords
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.editing.flags import compute_keyword_changes
from fabric_compat.translate.result import FabricArguments, LegacyArguments, Translation
from fabric_compat.translate.spec import ObjectSpec
from fabric_compat.translate.steps import translate_arguments
from fabric_compat.utils.types import Kwargs

# The objects' own rule reports these.
_OF_OBJECTS = ("FC201", "FC202", "FC203", "FC204")
# A rewrite cannot give the old result, or should not.
_BY_HAND = ("FC205", "FC401", "FC402")
# For a flag that is only known at run time but needs no more than a default: a value that stands in, and the default.
_INLINE = {"devices": (2, '"auto"'), "num_nodes": (1, "1")}
# Stands in for a strategy object that the translation would pass through. Any name but the default would do.
_OTHER_STRATEGY = "ddp_find_unused_parameters_true"
_EXPLAIN = "`fabric-compat explain` to translate its arguments there"
_NO_SPACE = cst.SimpleWhitespace("")


@rule(cst.Call)
def constructor(call: cst.Call, context: Context) -> Iterator[Finding]:
    found = context.facts.constructions.get(call)
    if found is None or any(last_name(arg.value).endswith(FLAGS_HELPER) for arg in call.args):
        return
    old = {name: _value(name, node, context) for name, node in found.given.items() if name in FLAGS}
    try:
        needs_helper = is_starred(call) or find_cast(found, context) == "at run time"
        translation = None if needs_helper else _try_to_translate(old, context)
        yield from (
            [_rewrite_through_helper(found, context)]
            if translation is None
            else _rewrite_in_place(found, old, translation, context)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        yield context.finding(call, "FC505", str(error))
    may_be_any = is_starred(call) or old.get("strategy") is NOT_LITERAL
    if may_be_any and context.facts.mentions(r"[\"']ddp_sharded"):
        yield context.finding(call, "FC555", 'it has no such name, and the nearest is "fsdp"', old="ddp_sharded")


@rule(cst.ClassDef)
def never_constructed(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    classes = context.program.classes
    is_leaf = classes.is_lite(cls) and classes.list_subclasses(cls) == [cls]
    if is_leaf and not (
        classes.defines(cls, "__init__") or context.facts.is_constructed(cls) or context.release.has_old_fabric
    ):
        yield context.finding(cls.name, "FC504", _EXPLAIN)


@rule(cst.Arg)
def class_is_handed_on(argument: cst.Arg, context: Context) -> Iterator[Finding]:
    """Report a Lite class that is passed to `functools.partial`, a registry or other code that we cannot follow."""
    call = context.source.parents[argument]
    if type(argument.value) not in (cst.Name, cst.Attribute) or type(call) is not cst.Call:
        return
    is_class = any(constructs(value, context.program) for value in context.values(argument.value))
    if is_class and last_name(call.func) not in HARMLESS_CALLS and not any(context.program.callees(call)):
        yield context.finding(argument.value, "FC504", _EXPLAIN)


def _value(name: str, node: cst.BaseExpression, context: Context) -> object:
    """A literal, or the inert objects that the expression certainly stands for."""
    if (value := literal(node)) is not NOT_LITERAL or name not in ("accelerator", "strategy", "plugins"):
        return value
    values = list(context.facts.flattened(node))
    if not values or not all(isinstance(value, (CallResult, Instance)) for value in values):
        return NOT_LITERAL
    made = {value.call: value.path for value in values if isinstance(value, CallResult) and value.call}
    with suppress(TypeError, ValueError):  # Reported where the object is made.
        records = [
            build_removed_object(call, cls, context.program)
            for call, path in made.items()
            if (cls := find_removed_class(path))
        ]
        if name == "plugins":
            return records
        if len(values) == 1 and (records or name == "strategy"):
            return records[0] if records else _OTHER_STRATEGY
    return NOT_LITERAL


def _try_to_translate(old: Mapping[str, object], context: Context) -> Translation | None:
    """Return the translation of the old flags, or `None` if it depends on values that are known only at run time."""
    unknown = [name for name, value in old.items() if value is NOT_LITERAL]
    if not all(_can_stay_inline(name, old, context) for name in unknown):
        return None
    stand_ins = {name: _INLINE[name][0] if name in _INLINE else None for name in unknown}
    translation = translate_arguments(LegacyArguments().change(**{**old, **stand_ins}), context.release)
    depends_on_count = any(note.code == "FC111" for note in translation.notes)
    if depends_on_count and translation.arguments.strategy == "ddp_spawn" and context.source.document.is_interactive:
        return replace(translation, arguments=replace(translation.arguments, strategy="ddp_notebook"))
    return None if depends_on_count and translation.arguments.strategy == "auto" else translation


def _can_stay_inline(name: str, old: Mapping[str, object], context: Context) -> bool:
    may_be_tpu = bool(old.get("tpu_cores")) or old.get("accelerator") in ("tpu", "auto")
    if name == "precision":  # Fabric reads the old values itself.
        return not (may_be_tpu or old.get("plugins"))
    chooses_strategy = old.get("strategy") is None and context.release.default_parallel_strategy != "ddp"
    return name in _INLINE and not (
        may_be_tpu or old.get("gpus") or chooses_strategy or context.release.gpu_needs_devices
    )


def _rewrite_in_place(
    found: Construction, old: Kwargs, translation: Translation, context: Context
) -> Iterator[Finding]:
    call, places = found.call, found.positions
    notes = [note for note in translation.notes if _is_about_the_call(note, found, context)]
    yield from (Finding(call, (note,)) for note in notes if note.code in _BY_HAND)
    notes = [note for note in notes if note.code not in _BY_HAND]

    keywords = compute_keyword_changes(places, old, _new_values(found, old, translation.arguments))
    names = keywords.names | {places[name]: None for name in places if name == "release"}
    changes = {name: _with_default(name) for name in _INLINE if old.get(name) is NOT_LITERAL}
    changes = {name: change for name, change in changes.items() if _may_be_none(found.given[name])}
    if isinstance(translation.arguments.strategy, ObjectSpec) and old.get("strategy") is None and old.get("plugins"):
        if isinstance(old["plugins"], list) and len(list(context.facts.flattened(found.given["plugins"]))) > 1:
            raise ValueError("move the strategy from `plugins=` to `strategy=`.")
        if isinstance(old["plugins"], list):
            names |= {places["plugins"]: "strategy"} | {places[name]: None for name in places if name == "strategy"}
            changes["plugins"] = _only_item
    is_positional = any(call.args[index].keyword is None for index in names)
    if not (keywords.change_something or changes or is_positional or "release" in places):
        return

    def fix(editor: Editor) -> None:
        for name, change in changes.items():
            editor.change(found.given[name], change)
        editor.change(call, lambda new: with_keywords(new, names, keywords.values))

    if is_positional or not notes:
        written = ", ".join(f"{name}={value}" for name, value in keywords.values.items())
        advice = f"`{written}`" if written and not notes else "keywords, and no `None`"
        notes.append(Note("FC502", context.snippet(call), advice))
    yield Finding(call, tuple(notes), fix)


def _is_about_the_call(note: Note, found: Construction, context: Context) -> bool:
    objects = [
        value.path for node in found.given.values() for value in context.values(node) if isinstance(value, CallResult)
    ]
    if note.code == "FC205":
        return note.old.startswith("strategy=")
    if note.code == "FC401":  # Only the Trainer's strategy objects lost the precision.
        return not any(is_in_fabric(path) and path.endswith("Strategy") for path in objects)
    return note.code not in _OF_OBJECTS and not (note.code == "FC109" and found.is_named_fabric)


def _new_values(found: Construction, old: Kwargs, arguments: FabricArguments) -> Kwargs:
    """The flags whose new value can be written as a literal."""
    new = {name: getattr(arguments, name) for name in FLAGS[:5] if old.get(name) is not NOT_LITERAL}
    if "plugins" in old and literal(found.given["plugins"]) is not NOT_LITERAL:
        new["plugins"] = ()
    if found.is_named_fabric and isinstance(old.get("devices"), list):
        del new["devices"]  # A TPU core's index may have been shifted by an earlier migration.
    if isinstance(strategy := new["strategy"], ObjectSpec):
        del new["strategy"]
        if any(isinstance(old.get(name), str) for name in ("strategy", "plugins")):
            if strategy.name != "DDPStrategy":
                raise ValueError(f"write `strategy={strategy}`.")
            new["strategy"] = "ddp_spawn" if strategy.arguments else "ddp"
    if isinstance(old.get("strategy"), RemovedClass) and old["strategy"].accelerator is not None:
        # Fabric refuses an accelerator in both places, and assumes CUDA for mixed precision when it has an object.
        if arguments.accelerator == "cpu" and str(arguments.precision).endswith("mixed"):
            raise ValueError('take the accelerator out of the strategy, and pass `accelerator="cpu"`.')
        new["accelerator"] = "auto"
    return new


def _may_be_none(node: cst.BaseExpression) -> bool:
    has_default = isinstance(node, cst.BooleanOperation) and literal(node.right) not in (None, NOT_LITERAL)
    is_number = isinstance(node, cst.BinaryOperation) or last_name(node) in ("int", "len", "device_count")
    return not (has_default or is_number)


def _with_default(name: str) -> Callable[[cst.BaseExpression], cst.BaseExpression]:
    def change(node: cst.BaseExpression) -> cst.BaseExpression:
        if isinstance(node, (cst.IfExp, cst.NamedExpr)) and not node.lpar:
            node = node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return cst.BooleanOperation(node, cst.Or(), cst.parse_expression(_INLINE[name][1]))

    return change


def _only_item(node: cst.BaseExpression) -> cst.BaseExpression:
    return node.elements[0].value if isinstance(node, (cst.List, cst.Tuple)) else node


def _rewrite_through_helper(found: Construction, context: Context) -> Finding:
    call = found.call
    possible = _list_possible_flags(found, context)
    beyond = {name: index for name, index in found.positions.items() if name not in FLAGS[:6]}
    names = {index: None if name == "release" else name for name, index in beyond.items()}

    def wrapped(new: cst.Call, helper: str) -> cst.Call:
        inner = with_keywords(new, names, {}) if names else new
        inner = inner.with_changes(func=cst.Name(helper), args=inner.args[found.skip :], lpar=(), rpar=())
        args = [*(cst.Arg(arg.value) for arg in new.args[: found.skip]), cst.Arg(inner, star="**")]
        return new.with_changes(args=args, whitespace_before_args=_NO_SPACE)

    def fix(editor: Editor) -> None:
        helper = editor.helper(FLAGS_HELPER, call, *possible)
        editor.change(call, lambda new: wrapped(new, helper))

    return context.finding(call, "FC503", f"the helper `{FLAGS_HELPER}`", fix)


def _list_possible_flags(found: Construction, context: Context) -> set[str]:
    """Return the flags and cases that the `fabric_flags` helper must handle for this call."""
    given, mentions = found.given, context.facts.mentions
    possible = {name for name, node in given.items() if literal(node) is not None}
    possible |= {"gpus" for name in ("gpus", "tpu_cores") if name in given}  # Fabric refuses even their `None`.
    if is_starred(found.call):
        possible |= {"strategy", "precision", "gpus", *filter(mentions, ("tpu_cores", "plugins"))}
    if "tpu_cores" in possible or mentions(r"(?i)\btpu\b"):
        possible.add("tpu")
    if "strategy" in possible and mentions(r"Accelerator\("):
        possible.add("strategy_with_hardware")
    if "strategy" not in given or _value("strategy", given["strategy"], context) in (None, NOT_LITERAL):
        possible.add("no_strategy")
    return possible | ({"casts"} if find_cast(found, context) == "at run time" else set())
