"""What happened around the training: errors, side effects of the constructor, spawning, and the engines."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import CallResult, Instance, Value
from fabric_compat.migrate.editing.calls import last_name, literal, receiver

_ENGINES = {
    "deepspeed": "Fabric never steps the DeepSpeed engine, `state_dict()` is partial, and models built in `run` are "
    "partitioned only inside `init_module()`",
    "fsdp": "`save` and `load` need the model itself, and layers are wrapped only inside `init_module()`",
    "xla": "on one TPU core `setup(model, optimizer)` trains nothing, and moving a model unties its weights",
}


@rule(cst.ExceptHandler)
def errors(handler: cst.ExceptHandler, context: Context) -> Iterator[Finding]:
    caught = (
        [] if handler.type is None else [getattr(value, "path", "") for value in context.facts.flattened(handler.type)]
    )
    if context.release.errors != "builtin" and any(path.endswith(".MisconfigurationException") for path in caught):
        yield context.finding(
            handler, "FC552", "`ValueError`, `TypeError` or `RuntimeError`", old="except MisconfigurationException"
        )


def _switched_on(place: cst.CSTNode, value: cst.BaseExpression, context: Context) -> Iterator[Finding]:
    cls = context.source.enclosing(place, cst.ClassDef)
    is_after_the_constructor = cls is not None and context.program.classes.is_lite(cls)
    if context.release.resets_cudnn_flags and literal(value) is not False and not is_after_the_constructor:
        yield context.finding(place, "FC554", "`False` for the old numbers, if it ran before the constructor")


@rule(cst.Assign)
def cudnn_benchmark(assignment: cst.Assign, context: Context) -> Iterator[Finding]:
    target = assignment.targets[0].target
    if isinstance(target, cst.Attribute) and "torch.backends.cudnn.benchmark" in context.paths(target):
        yield from _switched_on(assignment, assignment.value, context)


@rule(cst.Call)
def deterministic_algorithms(call: cst.Call, context: Context) -> Iterator[Finding]:
    if call.args and context.paths(call.func) == ["torch.use_deterministic_algorithms"]:
        yield from _switched_on(call, call.args[0].value, context)


@rule(cst.SimpleString)
def backend_variable(string: cst.SimpleString, context: Context) -> Iterator[Finding]:
    if context.release.reads_backend_variable and literal(string) == "PL_TORCH_DISTRIBUTED_BACKEND":
        yield context.finding(string, "FC113", "`strategy=DDPStrategy(process_group_backend=...)`")


@rule(cst.Call)
def model_given_to_run(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    is_run = (
        last_name(call.func) == "run" and owner is not None and last_name(owner) != "super" and context.is_lite(owner)
    )
    is_made = any(map(context.program.is_lite, context.values(call))) and call not in context.facts.constructions
    if (is_run or is_made) and any(
        job.start == "spawn" and job.hardware in ("cpu", "auto") for job in context.facts.jobs
    ):
        for argument in call.args:
            if any(_is_module(value, context) for value in context.values(argument.value)):
                yield context.finding(argument.value, "FC404", "`return model.state_dict()` from `run`")


def _is_module(value: Value, context: Context) -> bool:
    paths = (
        context.program.classes.outside_bases(value.cls)
        if isinstance(value, Instance)
        else [value.path]
        if isinstance(value, CallResult)
        else []
    )
    return any(
        path.startswith(("torch.nn.", "torchvision.models.")) or path.endswith("LightningModule") for path in paths
    )


@rule(cst.Call)
def engines(call: cst.Call, context: Context) -> Iterator[Finding]:
    if (found := context.facts.constructions.get(call)) is not None:
        for engine in sorted({job.engine for job in context.facts.jobs_of(found) if job.engine}):
            yield context.finding(call, "FC555", _ENGINES[engine], old=engine)
