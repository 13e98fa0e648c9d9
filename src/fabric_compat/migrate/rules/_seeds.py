"""Random streams: the seed that was picked, the workers' seeds, and the generators on entering `run`."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.names import FABRIC, is_seed_everything
from fabric_compat.migrate.analysis.values import NONE, Instance, SequenceValue
from fabric_compat.migrate.editing.calls import arguments, is_starred, last_name, literal
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.rules._samples import lineage, list_loaders

_ORDER = ("seed", "workers")


def _is_seeding(call: cst.Call, context: Context) -> bool:
    return context.is_member(call.func, "seed_everything") or any(map(is_seed_everything, context.paths(call.func)))


def _seedings(context: Context) -> list[cst.Call]:
    return [call for call in context.facts.calls("seed_everything") if _is_seeding(call, context)]


@rule(cst.Call)
def no_seed(call: cst.Call, context: Context) -> Iterator[Finding]:
    if (
        last_name(call.func) == "seed_everything"
        and context.release.picks_random_seed
        and _is_seeding(call, context)
        and not is_starred(call)
    ):
        seed = arguments(call, _ORDER).get("seed")
        if seed is None or NONE in context.program.values(seed) or _is_optional_flag(last_name(seed), context):
            yield context.finding(call, "FC543", "`random.randrange(2**32)` where no seed is given")


def _is_optional_flag(name: str, context: Context) -> bool:
    for call in context.facts.calls("add_argument"):
        spellings = [str(literal(arg.value)).lstrip("-").replace("-", "_") for arg in call.args if not arg.keyword]
        given = arguments(call)
        is_option = bool(call.args) and str(literal(call.args[0].value)).startswith("-") and "required" not in given
        if name in spellings and is_option and ("default" not in given or literal(given["default"]) is None):
            return True
    return False


@rule(cst.Call)
def worker_seeds(call: cst.Call, context: Context) -> Iterator[Finding]:
    if last_name(call.func) != "setup_dataloaders" or not context.release.seeds_workers_by_seed_sequence:
        return
    if not any(_seeds_workers(seeding, context) for seeding in _seedings(context)):
        return
    for node in dict.fromkeys(
        node for node, made in list_loaders(call, context) if made is None or _draws_in_workers(made, context)
    ):
        yield context.finding(node, "FC542", "a `worker_init_fn` of your own if the old augmentations matter")


def _seeds_workers(call: cst.Call, context: Context) -> bool:
    workers = arguments(call, _ORDER).get("workers")
    return context.is_member(call.func, "seed_everything") if workers is None else literal(workers) is not False


def _draws_in_workers(made: dict[str, cst.BaseExpression], context: Context) -> bool:
    if "worker_init_fn" in made or "num_workers" not in made or literal(made["num_workers"]) == 0:
        return False
    datasets = context.values(made["dataset"]) if "dataset" in made else frozenset()
    is_fixed = all(
        isinstance(dataset, SequenceValue)
        or (not isinstance(dataset, Instance) and lineage(dataset, context)[0] in ("TensorDataset", "range"))
        for dataset in datasets
    )
    return not is_fixed or "collate_fn" in made


@rule(cst.FunctionDef)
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
    outside = [seeding for seeding in _seedings(context) if not _is_in_a_method_but_init(seeding, context)]
    body = [
        statement
        for statement in run.body.body
        if not (statement is run.body.body[0] and run.get_docstring() is not None)
    ]
    if (
        True not in resets
        or not outside
        or not body
        or any(word in context.source.code(body[0]) for word in ("seed_everything(", "reset_seed("))
    ):
        return

    def fix(editor: Editor) -> None:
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
    is_certain = resets == {True} and is_only_entry
    launchers = " or ".join(_STRATEGIES[kind] for kind in context.release.reseeds_on_start)
    where = "" if is_certain else f", if the ranks are started by {launchers}"
    yield context.finding(run.name, "FC544", f"`reset_seed()` as its first line{where}", fix if is_certain else None)


_STRATEGIES = {"popen": "`ddp`", "spawn": "`ddp_spawn`"}


def _is_in_a_method_but_init(call: cst.Call, context: Context) -> bool:
    function = context.program.source_of(call).enclosing(call, cst.FunctionDef)
    cls = function and context.program.classes.owner(function)
    return bool(function and cls and context.program.classes.is_lite(cls) and function.name.value != "__init__")
