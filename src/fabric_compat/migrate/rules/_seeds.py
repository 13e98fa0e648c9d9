"""Random streams: the seed that was picked, and the generators on entering `run`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.names import FABRIC, is_seed_everything
from fabric_compat.migrate.analysis.program import parameter_order
from fabric_compat.migrate.analysis.values import NONE
from fabric_compat.migrate.editing.calls import arguments, is_starred, last_name, literal, make_call, with_arguments
from fabric_compat.migrate.editing.editor import Editor

_ORDER = ("seed", "workers")


def _is_seeding(call: cst.Call, context: Context) -> bool:
    return context.is_member(call.func, "seed_everything") or any(map(is_seed_everything, context.paths(call.func)))


def list_seedings(context: Context) -> list[cst.Call]:
    calls = context.facts.calls("seed_everything")
    return context.facts.remember(list_seedings, lambda: [call for call in calls if _is_seeding(call, context)])


@rule(cst.Call, "seed_everything", programs="old")
def no_seed(call: cst.Call, context: Context) -> Iterator[Finding]:
    if (
        last_name(call.func) == "seed_everything"
        and context.release.picks_random_seed
        and _is_seeding(call, context)
        and not is_starred(call)
    ):
        seed = arguments(call, _ORDER).get("seed")
        if last_name(seed).endswith("pick_seed"):
            return
        if seed is None or NONE in context.program.values(seed) or _is_optional_flag(last_name(seed), context):
            yield context.finding(call, "FC543", "the helper `pick_seed`", partial(_pick_seed, call, seed))


def _pick_seed(call: cst.Call, seed: cst.BaseExpression | None, editor: Editor) -> None:
    helper = editor.helper("pick_seed", call)
    if seed is None:
        editor.change(call, lambda new: with_arguments(new, [cst.Arg(make_call(helper)), *new.args]))
    else:
        editor.change(seed, lambda new: make_call(helper, new))


def _is_optional_flag(name: str, context: Context) -> bool:
    return name in context.facts.remember(_list_optional_flags, lambda: set(_list_optional_flags(context)))


def _list_optional_flags(context: Context) -> Iterator[str]:
    """Yield the names of the program's command-line options that are None unless they are given."""
    for call in context.facts.calls("add_argument"):
        spellings = [str(literal(arg.value)).lstrip("-").replace("-", "_") for arg in call.args if not arg.keyword]
        given = arguments(call)
        is_option = bool(call.args) and str(literal(call.args[0].value)).startswith("-") and "required" not in given
        if is_option and ("default" not in given or literal(given["default"]) is None):
            yield from spellings


@rule(cst.FunctionDef, "run")
def generators_were_reset(run: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    classes = context.program.classes
    cls = classes.owner(run)
    if (
        run.name.value != "run"
        or cls is None
        or not classes.is_lite(cls)
        or not isinstance(run.body, cst.IndentedBlock)
    ):
        return
    resets = {job.start in context.release.reseeds_on_start for job in context.facts.jobs}
    outside = context.facts.remember(
        generators_were_reset,
        lambda: not all(_is_in_a_method_but_init(call, context) for call in list_seedings(context)),
    )
    body = [
        statement
        for statement in run.body.body
        if not (statement is run.body.body[0] and run.get_docstring() is not None)
    ]
    if (
        True not in resets
        or not outside
        or not body
        or any(
            word in context.source.code(body[0]) for word in ("seed_everything(", "reset_seed(", "restart_generators(")
        )
    ):
        return

    def fix(editor: Editor) -> None:
        if resets != {True}:
            editor.insert_before(body[0], f"{editor.helper('restart_generators', run)}({parameter_order(run)[0]})")
            return
        reset = editor.imports.name_for(f"{FABRIC}.utilities.seed.reset_seed", run)
        editor.insert_before(body[0], f"{reset}()  # Lightning 1.x started each rank from the global seed.")

    is_only_entry = (
        len(
            [
                relative
                for relative in classes.lineage(cls) + classes.list_subclasses(cls)
                if isinstance(relative, cst.ClassDef)
                and context.program.source_of(relative).bindings.get((relative, "run"))
            ]
        )
        == 2
    )
    is_certain = is_only_entry and bool(parameter_order(run))
    launchers = " or ".join(_STRATEGIES[kind] for kind in context.release.reseeds_on_start)
    where = "" if resets == {True} else f", if the ranks are started by {launchers}"
    yield context.finding(run.name, "FC544", f"`reset_seed()` as its first line{where}", fix if is_certain else None)


_STRATEGIES = {"popen": "`ddp`", "spawn": "`ddp_spawn`"}


def _is_in_a_method_but_init(call: cst.Call, context: Context) -> bool:
    function = context.program.source_of(call).enclosing(call, cst.FunctionDef)
    cls = function and context.program.classes.owner(function)
    return bool(function and cls and context.program.classes.is_lite(cls) and function.name.value != "__init__")
