"""Where a Trainer is built: its class, its flags, and the strategy objects that it gets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import libcst as cst

from fabric_compat import legacy
from fabric_compat.config.releases import DEFAULT, RELEASES
from fabric_compat.config.trainer_arguments import is_default
from fabric_compat.config.trainer_names import HARDWARE_ARGUMENTS, REMOVED_ARGUMENTS
from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate._rule import Context, Finding, rewrite_keywords, rule
from fabric_compat.migrate.analysis.names import find_provided_target, find_removed_class, find_trainer_package
from fabric_compat.migrate.analysis.roles import find_role_of_value, has_role, list_own_lineage
from fabric_compat.migrate.analysis.values import CallResult, Defined, External, Instance, SequenceValue
from fabric_compat.migrate.editing.calls import (
    NOT_LITERAL,
    arguments,
    is_starred,
    last_name,
    literal,
    positions,
    receiver,
    with_keywords,
)
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.editing.flags import Keywords, compute_keyword_changes
from fabric_compat.migrate.helpers.tables import IGNORED_FLAGS, REFUSED_FLAGS
from fabric_compat.migrate.rules._ported import use_class, use_helper
from fabric_compat.translate.spec import format_source
from fabric_compat.translate.trainer import translate_trainer
from fabric_compat.translate.trainer_hardware import HARDWARE_FLAGS

_DDP_CLASSES = (legacy.DDPStrategy, legacy.DDPSpawnStrategy, legacy.DDPPlugin, legacy.DDPSpawnPlugin)
_RESUME = "resume_from_checkpoint"
# Today's Trainer has these too, but not with every value that they could have.
_NARROWED = ("accumulate_grad_batches", "max_steps", "profiler")
_PORTED = "the helper `PortedTrainer`"


def _is_old_code(context: Context) -> bool:
    """`Trainer(strategy="ddp")` is valid in both generations, and is left alone without a sign of the old one."""
    if context.release is not DEFAULT:
        return context.release.has_old_trainer
    imported = (binding.imported or "" for group in context.source.bindings.values() for binding in group)
    keywords = {last_name(arg.keyword) for call in context.facts.trainer_calls for arg in call.args}
    has_old_import = any(find_trainer_package(path) and find_provided_target(path) for path in imported)
    return (
        context.facts.has_lite or has_old_import or not keywords.isdisjoint((*HARDWARE_ARGUMENTS, *REMOVED_ARGUMENTS))
    )


@rule(cst.Module, programs="any")
def trainers(_: cst.Module, context: Context) -> Iterator[Finding]:
    for call in context.facts.trainer_calls:
        if call in context.source.order and not _is_ported(call, context) and _is_old_code(context):
            yield from _report_lost_flags(call, context)
            yield from _search_unused_parameters(call, context)
            try:
                yield from _rewrite_construction(call, context)
            except (TypeError, ValueError, RuntimeError) as error:
                yield context.finding(call.func, "FC505", str(error))


def _is_ported(call: cst.Call, context: Context) -> bool:
    """Return whether the call builds a class that an earlier migration has put on top of its own helper."""
    values = context.values(receiver(call) or call.func) if last_name(call) == "__init__" else context.values(call.func)
    classes = [value.cls if isinstance(value, Instance) else getattr(value, "node", None) for value in values]
    return any(
        len(list_own_lineage(cls, context)) + len(context.program.classes.outside_bases(cls))
        < len(context.program.classes.lineage(cls))
        for cls in classes
        if isinstance(cls, cst.ClassDef)
    )


def _report_lost_flags(call: cst.Call, context: Context) -> Iterator[Finding]:
    given, release = arguments(call), context.release
    for name, node in given.items():
        is_on_one_machine = name == "prepare_data_per_node" and "num_nodes" not in given
        if name in REFUSED_FLAGS and not (is_default(name, literal(node)) or is_on_one_machine):
            yield context.finding(node, "FC560", REMOVED_ARGUMENTS[name], old=f"{name}=")
    if literal(given.get("overfit_batches", cst.Integer("0"))) and (
        release.overfits_on_training_data or release.overfits_without_validation
    ):
        old = "validated on the training data" if release.overfits_on_training_data else "switched validation off"
        yield context.finding(given["overfit_batches"], "FC566", f"it {old}. Pass the loaders that you want")
    loggers = context.values(given["logger"]) if "logger" in given and release.combines_loggers else ()
    if any(isinstance(value, SequenceValue) and len(value.items) != 1 for value in loggers):
        advice = "`trainer.logger` was all of them, and is now the first, which also names the folder of checkpoints"
        yield context.finding(given["logger"], "FC566", f"{advice}. Use `trainer.loggers` and `dirpath=`")


def _rewrite_construction(call: cst.Call, context: Context) -> Iterator[Finding]:
    is_stock = last_name(call) != "__init__" and all(isinstance(value, External) for value in context.values(call.func))
    skip = int(last_name(call) == "__init__" and last_name(receiver(call)) != "super")
    if any(not arg.keyword and arg.star != "**" for arg in call.args[skip:] if arg.star != "*"):
        raise ValueError("pass its arguments by keyword.")
    fits = _find_fits_to_resume(call, context) if is_stock else []
    in_place = _translate_in_place(call, context)
    if not context.facts.has_old_trainer:
        advice = "name the program's release with --lightning, on which its Trainer's behaviour depends."
        if in_place is None or (_RESUME in arguments(call) and not fits):
            raise ValueError(advice)
    if in_place is None:
        fix = partial(_translate_at_run_time, call, is_stock, context)
        yield context.finding(call, "FC503", f"the helper `{'build_trainer' if is_stock else 'trainer_flags'}`", fix)
    else:
        keywords, notes = in_place
        if keywords.change_something:
            notes = notes or [Note("FC502", context.snippet(call), "`devices`, and no `None`")]
            yield Finding(call, tuple(notes), rewrite_keywords(call, keywords.names, keywords.values))
        if is_stock and context.facts.has_old_trainer:
            yield context.finding(call.func, "FC565", _PORTED, partial(use_class, call.func, "PortedTrainer", context))
    if fits:
        path = arguments(call)[_RESUME]

        def move_path(editor: Editor) -> None:
            editor.change(call, lambda new: with_keywords(new, {positions(new, ())[_RESUME]: None}, {}))
            for fit in fits:
                editor.change(fit, lambda new: with_keywords(new, {}, {"ckpt_path": path}))

        yield context.finding(path, "FC560", "`trainer.fit(..., ckpt_path=...)`", move_path, old=f"{_RESUME}=")


def _find_fits_to_resume(call: cst.Call, context: Context) -> list[cst.Call]:
    """Return the calls of `fit` that can take over the path to resume from, or none if the Trainer has to keep it."""
    path, source = arguments(call).get(_RESUME), context.source
    root = path
    while isinstance(root, cst.Attribute):
        root = root.value
    is_steady = isinstance(root, cst.SimpleString) or (
        isinstance(root, cst.Name) and len(source.lookup(root, root.value)) == 1
    )
    if path is None or not is_steady or context.facts.mentions(rf"trainer\.{_RESUME}"):
        return []
    fits = [
        fit
        for fit in context.facts.calls("fit")
        if any(getattr(value, "call", None) is call for value in context.values(receiver(fit) or fit))
    ]
    is_near = all(fit in source.order and source.scope_of(fit) is source.scope_of(call) for fit in fits)
    return fits if is_near and not any(is_starred(fit) or "ckpt_path" in arguments(fit) for fit in fits) else []


def _translate_in_place(call: cst.Call, context: Context) -> tuple[Keywords, list[Note]] | None:
    """Return the changes to the call's keywords, or `None` if they depend on values known only at run time."""
    given, places = arguments(call), positions(call, ())
    old = {name: literal(node) for name, node in given.items() if name != _RESUME and name not in REFUSED_FLAGS}
    has_object = "strategy" in given and all(
        isinstance(value, CallResult) for value in context.values(given["strategy"])
    )
    unknown = {name for name, value in old.items() if value is NOT_LITERAL}
    decisive = {*HARDWARE_FLAGS, *REMOVED_ARGUMENTS, *_NARROWED} - {*IGNORED_FLAGS, *["strategy"] * has_object}
    if is_starred(call) or unknown & decisive:
        return None
    known = {name: value for name, value in old.items() if name not in unknown and name not in IGNORED_FLAGS}
    release = context.release if context.release.has_old_trainer else RELEASES["1.9"]
    translation = translate_trainer(known | ({"strategy": "ddp"} if has_object else {}), release)
    hardware = {name: getattr(translation.hardware, name) for name in HARDWARE_FLAGS[:5]}
    depends_on_machine = hardware["strategy"] == "auto" and any(note.code == "FC111" for note in translation.notes)
    if translation.removed or depends_on_machine or not isinstance(hardware["strategy"], str):
        return None
    if has_object:
        del hardware["strategy"]
    found = compute_keyword_changes({name: places[name] for name in HARDWARE_FLAGS if name in old}, old, hardware)
    names, values = dict(found.names), dict(found.values)
    for name in given.keys() - {*HARDWARE_FLAGS, _RESUME}:
        if name in REFUSED_FLAGS:
            is_harmless = is_default(name, literal(given[name])) or name == "prepare_data_per_node"
            names |= {places[name]: None} if is_harmless else {}
        elif name in REMOVED_ARGUMENTS or (name in known and name not in translation.keywords):
            renamed = translate_trainer({name: known[name]}, RELEASES["2"]).keywords if name in known else {}
            new = next((key for key in renamed if key not in ("max_epochs", *given)), None)
            names[places[name]] = new
            values |= {new: format_source(renamed[new])} if new else {}
        elif name in known and known[name] != translation.keywords[name]:
            names[places[name]], values[name] = name, format_source(translation.keywords[name])
    for name in ("distributed_backend", "plugins"):
        names |= {places[name]: None} if name in old else {}
    notes = [note for note in translation.notes if note.code != "FC111" and not (has_object and "strategy" in note.old)]
    if "_find_unused_parameters_true" in values.get("strategy", ""):
        notes.append(
            Note("FC562", f"strategy={format_source(old.get('strategy'))}", f"`strategy={values['strategy']}`")
        )
    return Keywords(names, values), [replace(note, successor="Lightning 2") for note in notes]


def _translate_at_run_time(call: cst.Call, is_stock: bool, context: Context, editor: Editor) -> None:
    if is_stock:
        use_class(call.func, "build_trainer", context, editor)
        return
    helper = cst.Name(use_helper("trainer_flags", call, context, editor))

    def wrap(new: cst.Call) -> cst.Call:
        plain = [cst.Arg(arg.value, star=arg.star) for arg in new.args if not arg.keyword and arg.star != "**"]
        inner = new.with_changes(func=helper, args=new.args[len(plain) :], lpar=(), rpar=())
        return new.with_changes(
            args=[*plain, cst.Arg(inner, star="**")], whitespace_before_args=cst.SimpleWhitespace("")
        )

    editor.change(call, wrap)


def _search_unused_parameters(call: cst.Call, context: Context) -> Iterator[Finding]:
    given, advice = arguments(call), "`find_unused_parameters=True`"
    for value in context.facts.flattened(given["strategy"]) if "strategy" in given else ():
        made = value.call if isinstance(value, CallResult) and find_removed_class(value.path) in _DDP_CLASSES else None
        if made is None or "find_unused_parameters" in arguments(made):
            continue
        if context.program.source_of(made) is context.source and not is_starred(made):
            yield context.finding(made, "FC562", advice, rewrite_keywords(made, {}, {"find_unused_parameters": "True"}))
        else:
            yield context.finding(call.func, "FC562", advice, old=last_name(made))


@rule(cst.Attribute, "add_argparse_args", "from_argparse_args", "parse_argparser", "default_attributes", programs="any")
def argparse_helpers(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    values = context.values(node.value)
    if any(isinstance(value, Defined) for value in context.values(node)) or last_name(node.value) == "PortedTrainer":
        return
    is_kept = node.attr.value.endswith("_argparse_args") and context.facts.has_old_trainer
    if is_kept and has_role(node.value, "trainer", context):
        if all(isinstance(value, External) for value in values):
            fix = partial(use_class, node.value, "PortedTrainer", context)
            yield context.finding(node, "FC560", f"`PortedTrainer.{node.attr.value}`, a helper", fix)
        if isinstance(call := context.source.parents[node], cst.Call):
            yield from _report_lost_flags(call, context)
    elif any(find_role_of_value(value, context) in ("trainer", "data") for value in values):
        yield context.finding(node, "FC560", "`LightningCLI`, or your own arguments")


@rule(cst.Call, "LightningCLI", "instantiate", "partial", programs="trainer")
def built_out_of_sight(call: cst.Call, context: Context) -> Iterator[Finding]:
    """A Trainer that a library builds from a configuration is told which class to use."""
    paths, given = context.paths(call.func), arguments(call)
    if any(path.endswith(".LightningCLI") for path in paths):
        yield from _port_command_line(call, context)
    elif any(path.startswith("hydra.") for path in paths) and call.args and "_target_" not in given:
        if "trainer" in context.source.code(call.args[0].value).rpartition(".")[2].lower():

            def fix(editor: Editor) -> None:
                helper = use_helper("build_trainer", call, context, editor)
                editor.change(call, lambda new: with_keywords(new, {}, {"_target_": helper}))

            yield context.finding(call, "FC503", "the helper `build_trainer` as its `_target_`", fix)
    elif call.args and all(
        find_trainer_package(path) and path.endswith(".Trainer") for path in context.paths(call.args[0].value) or [""]
    ):
        fix_class = partial(use_class, call.args[0].value, "build_trainer", context)
        yield context.finding(call, "FC503", "the helper `build_trainer`", fix_class)


@rule(cst.Module, programs="trainer")
def subclasses_of_the_command_line(_: cst.Module, context: Context) -> Iterator[Finding]:
    classes = context.program.classes
    names = [
        cls.name.value
        for cls in classes.all
        if any(base.endswith("LightningCLI") for base in classes.outside_bases(cls))
    ]
    for call in context.source.list_named(cst.Call, names):
        yield from _port_command_line(call, context)


def _port_command_line(call: cst.Call, context: Context) -> Iterator[Finding]:
    if "trainer_class" in arguments(call):
        return

    def fix(editor: Editor) -> None:
        helper = use_helper("PortedTrainer", call, context, editor)
        editor.change(call, lambda new: with_keywords(new, {}, {"trainer_class": helper}))

    yield context.finding(call, "FC565", f"{_PORTED} as its `trainer_class`", fix)
    advice = "`fabric-compat explain` on the `trainer` section of each configuration, and name its `accelerator`"
    yield context.finding(call, "FC504", advice, old="The Trainer of LightningCLI")
