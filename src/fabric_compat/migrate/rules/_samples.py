"""Which samples each rank gets, and in what order."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import CallResult, Instance, Value
from fabric_compat.migrate.editing.calls import arguments, is_starred, last_name, literal, receiver

LOADER_ORDER = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers")
_OWN_SAMPLER = "the sampler that the page of rules gives for your release, if the old order matters"


def list_loaders(
    call: cst.Call, context: Context
) -> Iterator[tuple[cst.BaseExpression, dict[str, cst.BaseExpression] | None]]:
    """Each loader given to `setup_dataloaders`, with the arguments that it was made with, if they can be seen."""
    for argument in call.args if context.is_member(call.func, "setup_dataloaders") else ():
        for value in () if argument.keyword or argument.star == "**" else context.values(argument.value):
            made = value.call if isinstance(value, CallResult) and value.path.endswith("DataLoader") else None
            yield argument.value, None if made is None or is_starred(made) else arguments(made, LOADER_ORDER)


def lineage(value: Value, context: Context) -> list[str]:
    """The last names of the classes from outside the project that the value is an instance of."""
    paths = (
        context.program.classes.outside_bases(value.cls)
        if isinstance(value, Instance)
        else [getattr(value, "path", "")]
    )
    return [path.rpartition(".")[2] for path in paths]


@rule(cst.Call)
def sample_order(call: cst.Call, context: Context) -> Iterator[Finding]:
    given = arguments(call)
    switch = given.get("replace_sampler") or given.get("use_distributed_sampler")
    replaces = context.facts.is_distributed and (switch is None or literal(switch) is not False)
    seen = set()
    for node, made in list_loaders(call, context):
        if made is not None and any(
            "IterableDataset" in lineage(dataset, context) for dataset in _values(made, "dataset", context)
        ):
            continue
        samplers = (
            [] if made is None else [*_values(made, "sampler", context), *_values(made, "batch_sampler", context)]
        )
        if (
            node not in seen
            and _counts_epochs(samplers, context)
            and context.release.set_epoch == "manual"
            and not context.facts.calls("set_epoch")
        ):
            seen.add(node)
            yield context.finding(node, "FC541", "a sampler whose `set_epoch` does nothing, to keep one order")
        is_split = bool(samplers) and all("DistributedSampler" in lineage(sampler, context) for sampler in samplers)
        if node not in seen and replaces and not is_split and _order_differs(made, samplers, context):
            seen.add(node)
            yield context.finding(node, "FC540", _OWN_SAMPLER)


def _values(made: dict[str, cst.BaseExpression], name: str, context: Context) -> frozenset[Value]:
    return context.values(made[name]) if name in made else frozenset()


def _counts_epochs(samplers: list[Value], context: Context) -> bool:
    def has_set_epoch(value: Value) -> bool:
        return isinstance(value, Instance) and context.program.classes.defines(value.cls, "set_epoch")

    return any(has_set_epoch(sampler) or "DistributedSampler" in lineage(sampler, context) for sampler in samplers)


def _order_differs(made: dict[str, cst.BaseExpression] | None, samplers: list[Value], context: Context) -> bool:
    release = context.release
    if release.shuffles_unshuffled_loaders:
        return True
    plain_batches = made is not None and any(
        isinstance(sampler, CallResult) for sampler in _values(made, "batch_sampler", context)
    )
    if plain_batches or release.splits_sampler_output != "always":
        return plain_batches
    if made is None:
        return True
    is_shuffled = "shuffle" in made and bool(literal(made["shuffle"]))
    is_unknown = any(not isinstance(sampler, (CallResult, Instance)) for sampler in samplers)
    return is_shuffled or is_unknown or any("RandomSampler" in lineage(sampler, context) for sampler in samplers)


@rule(cst.Call)
def set_epoch(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if (
        last_name(call.func) != "set_epoch"
        or owner is None
        or context.release.set_epoch not in ("manual", "until called")
    ):
        return
    is_inside_one = last_name(getattr(context.source.enclosing(call, cst.FunctionDef), "name", None)) == "set_epoch"
    is_dataset = "dataset" in last_name(owner).lower() or any(
        "Dataset" in "".join(lineage(dataset, context)) for dataset in context.values(owner)
    )
    if context.facts.calls("setup_dataloaders") and not (is_inside_one or is_dataset):
        yield context.finding(
            call, "FC541", "`loader._num_iter_calls = epoch` if a pass's number is not its epoch, as after a resume"
        )
