"""What happened around the training: errors, side effects of the constructor, spawning, and the engines."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import Instance, Made, Value
from fabric_compat.migrate.editing.calls import last_name, literal, receiver

_ENGINES = {
    "deepspeed": "Fabric never steps the DeepSpeed engine, `state_dict()` is partial, and models built in `run` are "
    "partitioned only inside `init_module()`",
    "fsdp": "`save` and `load` need the model itself, and layers are wrapped only inside `init_module()`",
    "xla": "on one TPU core `setup(model, optimizer)` trains nothing, and moving a model unties its weights",
}


@rule(cst.ExceptHandler)
def errors(handler: cst.ExceptHandler, at: Context) -> Iterator[Finding]:
    caught = [] if handler.type is None else [getattr(value, "path", "") for value in at.facts.flattened(handler.type)]
    if at.release.errors != "builtin" and any(path.endswith(".MisconfigurationException") for path in caught):
        yield at.finding(
            handler, "FC552", "`ValueError`, `TypeError` or `RuntimeError`", old="except MisconfigurationException"
        )


def _switched_on(place: cst.CSTNode, value: cst.BaseExpression, at: Context) -> Iterator[Finding]:
    cls = at.source.enclosing(place, cst.ClassDef)
    is_after_the_constructor = cls is not None and at.program.classes.is_lite(cls)
    if at.release.resets_cudnn_flags and literal(value) is not False and not is_after_the_constructor:
        yield at.finding(place, "FC554", "`False` for the old numbers, if it ran before the constructor")


@rule(cst.Assign)
def cudnn_benchmark(assignment: cst.Assign, at: Context) -> Iterator[Finding]:
    target = assignment.targets[0].target
    if isinstance(target, cst.Attribute) and "torch.backends.cudnn.benchmark" in at.paths(target):
        yield from _switched_on(assignment, assignment.value, at)


@rule(cst.Call)
def deterministic_algorithms(call: cst.Call, at: Context) -> Iterator[Finding]:
    if call.args and at.paths(call.func) == ["torch.use_deterministic_algorithms"]:
        yield from _switched_on(call, call.args[0].value, at)


@rule(cst.SimpleString)
def backend_variable(string: cst.SimpleString, at: Context) -> Iterator[Finding]:
    if at.release.reads_backend_variable and literal(string) == "PL_TORCH_DISTRIBUTED_BACKEND":
        yield at.finding(string, "FC113", "`strategy=DDPStrategy(process_group_backend=...)`")


@rule(cst.Call)
def model_given_to_run(call: cst.Call, at: Context) -> Iterator[Finding]:
    owner = receiver(call)
    is_run = last_name(call.func) == "run" and owner is not None and last_name(owner) != "super" and at.is_lite(owner)
    is_made = any(map(at.program.is_lite, at.values(call))) and call not in at.facts.constructions
    if (is_run or is_made) and any(job.start == "spawn" and job.hardware in ("cpu", "auto") for job in at.facts.jobs):
        for argument in call.args:
            if any(_is_module(value, at) for value in at.values(argument.value)):
                yield at.finding(argument.value, "FC404", "`return model.state_dict()` from `run`")


def _is_module(value: Value, at: Context) -> bool:
    paths = (
        at.program.classes.outside_bases(value.cls)
        if isinstance(value, Instance)
        else [value.path]
        if isinstance(value, Made)
        else []
    )
    return any(
        path.startswith(("torch.nn.", "torchvision.models.")) or path.endswith("LightningModule") for path in paths
    )


@rule(cst.Call)
def engines(call: cst.Call, at: Context) -> Iterator[Finding]:
    if (found := at.facts.constructions.get(call)) is not None:
        for engine in sorted({job.engine for job in at.facts.jobs_of(found) if job.engine}):
            yield at.finding(call, "FC555", _ENGINES[engine], old=engine)
