"""Which samples each rank gets, and in what order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import UNKNOWN, CallResult, Instance, LiteMember, SequenceValue, Value
from fabric_compat.migrate.editing.calls import arguments, is_starred, last_name, literal, receiver, with_arguments
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.rules._seeds import list_seedings

LOADER_ORDER = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers")
_CODES = {"sample_order": "FC540", "epochs": "FC541", "worker_seeds": "FC542", "old_keyword": "FC301"}
_Arguments = dict[str, cst.BaseExpression]


@rule(cst.Call, "setup_dataloaders")
def loaders(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if owner is None or any(context.program.callees(call)):
        return
    skip = int(LiteMember("setup_dataloaders", False) in context.values(call.func))
    given = arguments(call)
    switch = given.get("replace_sampler") or given.get("use_distributed_sampler")
    # `dp` counts, because it becomes DDP on the CPU.
    replaces = any(job.is_wrapped for job in context.facts.jobs) and (switch is None or literal(switch) is not False)
    reasons: dict[str, cst.BaseExpression] = {}
    for node, made in _list_loaders(call.args[skip:], context):
        reasons |= dict.fromkeys(_list_differences(made, replaces, context), node)
        if replaces and _keeps_plain_batches(made, context):
            yield context.finding(node, "FC540", "`DataLoader(sampler=..., batch_size=...)`, which keeps the batches")
    if "sample_order" in reasons and context.release.set_epoch == "manual":
        reasons.setdefault("epochs", reasons["sample_order"])
    if context.facts.mentions("replace_sampler"):  # It may reach the call through a `**`.
        reasons.update(("old_keyword", arg.value) for arg in call.args if arg.star == "**")
    if not reasons:
        return
    lite = cst.Name(context.find_lite_name(call) or "self") if last_name(owner) == "super" else None

    def fix(editor: Editor) -> None:
        helper = cst.Name(editor.helper("setup_loaders", call, *reasons))

        def call_helper(new: cst.Call) -> cst.Call:
            first = [] if skip else [cst.Arg(lite or cst.ensure_type(new.func, cst.Attribute).value)]
            return with_arguments(new, [*first, *new.args]).with_changes(func=helper)

        editor.change(call, call_helper)

    notes = [Note(_CODES[why], context.snippet(node), "the helper `setup_loaders`") for why, node in reasons.items()]
    yield Finding(next(iter(reasons.values())), tuple(notes), fix)


def _list_loaders(given: Sequence[cst.Arg], context: Context) -> Iterator[tuple[cst.BaseExpression, _Arguments | None]]:
    """Yield each loader with the arguments that it was made with, if they can be seen."""
    for argument in given:
        for value in () if argument.keyword or argument.star == "**" else context.values(argument.value) or UNKNOWN:
            made = value.call if isinstance(value, CallResult) and value.path.endswith("DataLoader") else None
            yield argument.value, None if made is None or is_starred(made) else arguments(made, LOADER_ORDER)


def _list_differences(made: _Arguments | None, replaces: bool, context: Context) -> Iterator[str]:
    """Yield the features of `setup_loaders` without which Fabric would give this loader other samples."""
    if _seeds_workers(context) and (made is None or _draws_in_workers(made, context)):
        yield "worker_seeds"
    if any("IterableDataset" in lineage(dataset, context) for dataset in _values(made or {}, "dataset", context)):
        return
    samplers = [value for name in ("sampler", "batch_sampler") for value in _values(made or {}, name, context)]
    is_split = bool(samplers) and all("DistributedSampler" in lineage(sampler, context) for sampler in samplers)
    if replaces and not is_split and _order_differs(made, samplers, context):
        yield "sample_order"
    has_epochs = (made is None or samplers) and context.facts.mentions(r"DistributedSampler|def set_epoch")
    if {
        "manual": has_epochs or (replaces and context.facts.calls("set_epoch")),
        "until called": context.facts.calls("set_epoch"),
        "overwritten": has_epochs and context.facts.mentions("batch_sampler|def set_epoch"),
    }.get(context.release.set_epoch):
        yield "epochs"


def lineage(value: Value, context: Context) -> list[str]:
    """The last names of the classes from outside the project that the value is an instance of."""
    paths = (
        context.program.classes.outside_bases(value.cls)
        if isinstance(value, Instance)
        else [getattr(value, "path", "")]
    )
    return [path.rpartition(".")[2] for path in paths]


def _values(made: _Arguments, name: str, context: Context) -> frozenset[Value]:
    return context.values(made[name]) if name in made else frozenset()


def _keeps_plain_batches(made: _Arguments | None, context: Context) -> bool:
    samplers = _values(made or {}, "batch_sampler", context)
    return any(isinstance(sampler, CallResult) and sampler.path.endswith(".BatchSampler") for sampler in samplers)


def _order_differs(made: _Arguments | None, samplers: list[Value], context: Context) -> bool:
    release = context.release
    if release.shuffles_unshuffled_loaders:
        return True
    if release.splits_sampler_output != "always":
        return (
            release.set_epoch == "overwritten"
            and (made is None or bool(samplers))
            and context.facts.mentions("def set_epoch")
        )
    return made is None or bool(samplers) or ("shuffle" in made and bool(literal(made["shuffle"])))


def _seeds_workers(context: Context) -> bool:
    def seeds_them(call: cst.Call) -> bool:
        workers = arguments(call, ("seed", "workers")).get("workers")
        return context.is_member(call.func, "seed_everything") if workers is None else literal(workers) is not False

    is_old = context.release.seeds_workers_by_seed_sequence
    return is_old and context.facts.remember(_seeds_workers, lambda: any(map(seeds_them, list_seedings(context))))


def _draws_in_workers(made: _Arguments, context: Context) -> bool:
    if "worker_init_fn" in made or "num_workers" not in made or literal(made["num_workers"]) == 0:
        return False
    is_fixed = all(
        isinstance(dataset, SequenceValue)
        or (not isinstance(dataset, Instance) and lineage(dataset, context)[0] in ("TensorDataset", "range"))
        for dataset in _values(made, "dataset", context)
    )
    return not is_fixed or "collate_fn" in made


@rule(cst.Call, "set_epoch")
def set_epoch(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if owner is None or context.release.set_epoch != "until called":
        return
    is_inside_one = last_name(getattr(context.source.enclosing(call, cst.FunctionDef), "name", None)) == "set_epoch"
    is_dataset = "dataset" in last_name(owner).lower() or any(
        "Dataset" in "".join(lineage(dataset, context)) for dataset in context.values(owner)
    )
    if context.facts.calls("setup_dataloaders") and not (is_inside_one or is_dataset):

        def fix(editor: Editor) -> None:
            helper = cst.Name(editor.helper("set_own_epoch", call))
            editor.change(call, lambda new: with_arguments(new, [cst.Arg(owner), *new.args]).with_changes(func=helper))

        yield context.finding(call, "FC541", "the helper `set_own_epoch`", fix)
