"""What happened around the training: errors, side effects of the constructor, spawning, and the engines."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import CallResult, Instance, Value
from fabric_compat.migrate.editing.calls import last_name, literal, receiver
from fabric_compat.migrate.editing.editor import Editor

_OLD_ERROR = ".MisconfigurationException"
_ENGINES = {
    "deepspeed": "Fabric never steps the DeepSpeed engine, `state_dict()` is partial, and models built in `run` are "
    "partitioned only inside `init_module()`",
    "fsdp": "`save` and `load` need the model itself, and layers are wrapped only inside `init_module()`",
    "xla": "on one TPU core `setup(model, optimizer)` trains nothing, and moving a model unties its weights",
}


@rule(cst.Try)
def errors(attempt: cst.Try, context: Context) -> Iterator[Finding]:
    if context.release.errors == "builtin" or "fabric_errors_as(" in context.source.code(attempt.body):
        return
    for handler in attempt.handlers:
        types = (
            [item.value for item in handler.type.elements] if isinstance(handler.type, cst.Tuple) else [handler.type]
        )
        for caught in filter(None, types):
            if any(getattr(value, "path", "").endswith(_OLD_ERROR) for value in context.facts.flattened(caught)):
                is_class = all(path.endswith(_OLD_ERROR) for path in context.paths(caught) or [""])
                advice = "the helper `fabric_errors_as`" if is_class else "`ValueError`, `TypeError` or `RuntimeError`"
                fix = partial(_convert_errors, attempt, context.source.code(caught)) if is_class else None
                yield context.finding(handler, "FC552", advice, fix, old="except MisconfigurationException")
                return


def _convert_errors(attempt: cst.Try, error_type: str, editor: Editor) -> None:
    item = cst.WithItem(cst.parse_expression(f"{editor.helper('fabric_errors_as', attempt)}({error_type})"))
    editor.change(attempt, lambda new: new.with_changes(body=cst.IndentedBlock([cst.With([item], new.body)])))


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


@rule(cst.Call, "use_deterministic_algorithms")
def deterministic_algorithms(call: cst.Call, context: Context) -> Iterator[Finding]:
    if call.args and context.paths(call.func) == ["torch.use_deterministic_algorithms"]:
        yield from _switched_on(call, call.args[0].value, context)


@rule(cst.SimpleString)
def backend_variable(string: cst.SimpleString, context: Context) -> Iterator[Finding]:
    if context.release.reads_backend_variable and string.value[1:-1] == "PL_TORCH_DISTRIBUTED_BACKEND":
        yield context.finding(string, "FC113", "`strategy=DDPStrategy(process_group_backend=...)`")


@rule(cst.Call)
def model_given_to_run(call: cst.Call, context: Context) -> Iterator[Finding]:
    if not call.args or not context.facts.is_distributed:
        return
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


@rule(cst.Call)
def abort_at_exit(call: cst.Call, context: Context) -> Iterator[Finding]:
    """A thread of gloo that still frees tensors while Python shuts down aborts the process."""
    found, facts = context.facts.constructions.get(call), context.facts
    if found is None or "sleep, 0.1)" in context.source.document.code:
        return
    is_on_gloo = all(job.start in ("popen", "spawn") and job.hardware == "cpu" for job in facts.jobs_of(found))
    is_first = call is next(other for other in context.source.all(cst.Call) if other in facts.constructions)
    if is_on_gloo and is_first and facts.calls("all_gather", "backward", "broadcast"):

        def fix(editor: Editor) -> None:
            register, sleep = (editor.spell(target, call) for target in ("atexit:register", "time:sleep"))
            reason = "Without a pause, a thread of gloo can abort a rank as it exits."
            editor.insert_before(context.source.top_level(call), f"{register}({sleep}, 0.1)  # {reason}")

        yield context.finding(call, "FC557", "`atexit.register(time.sleep, 0.1)`", fix)


@rule(cst.Module)
def torchrun_inside_slurm(_: cst.Module, context: Context) -> Iterator[Finding]:
    source = context.source
    is_affected = context.release.launches_inside_a_slurm_task and "TORCHELASTIC_" in source.document.code
    if is_affected and context.facts.mentions("SLURM_"):
        spellings: list[cst.SimpleString | cst.Name] = [*source.all(cst.SimpleString), *source.all(cst.Name)]
        for node in [node for node in spellings if "TORCHELASTIC_" in node.value][:1]:
            yield context.finding(node, "FC558", "`plugins=SLURMEnvironment()` for the old ranks")
