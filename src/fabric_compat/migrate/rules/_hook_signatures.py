"""The hooks that the Trainer still calls, but with other arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, change_node, rule
from fabric_compat.migrate.analysis.roles import find_role, find_role_of_value, has_role
from fabric_compat.migrate.editing.calls import is_starred, last_name, receiver, with_arguments
from fabric_compat.migrate.editing.functions import (
    list_parameters,
    reads_name,
    with_default,
    with_first_lines,
    with_parameters,
)

_INDEX = "{module}.active_optimizer"


@dataclass(frozen=True)
class _Signature:
    """`count` is today's number of arguments, after `self` and after a callback's `trainer` and `pl_module`.

    `dropped` has the position of each old argument that is gone, with its name and the code that still gives its value.
    """

    count: int
    dropped: Mapping[int, tuple[str, str | None]]


_SIGNATURES = {
    "on_train_batch_start": _Signature(2, {2: ("dataloader_idx", "0")}),
    "on_train_batch_end": _Signature(3, {3: ("dataloader_idx", "0")}),
    "on_train_epoch_end": _Signature(0, {0: ("outputs", None)}),
    "on_predict_epoch_end": _Signature(0, {0: ("results", "{module}.trainer.predict_loop._predictions")}),
    "optimizer_zero_grad": _Signature(3, {3: ("optimizer_idx", _INDEX)}),
    "on_before_optimizer_step": _Signature(1, {1: ("optimizer_idx", _INDEX)}),
    "configure_gradient_clipping": _Signature(3, {1: ("optimizer_idx", _INDEX)}),
    "lr_scheduler_step": _Signature(2, {1: ("optimizer_idx", None)}),
    "toggle_optimizer": _Signature(1, {1: ("optimizer_idx", _INDEX)}),
    "backward": _Signature(
        1, {1: ("optimizer", "{module}.trainer.optimizers[{module}.active_optimizer]"), 2: ("optimizer_idx", _INDEX)}
    ),
    "optimizer_step": _Signature(
        4,
        {
            3: ("optimizer_idx", _INDEX),
            5: ("on_tpu", '{module}.device.type == "xla"'),
            6: ("using_native_amp", '{module}.trainer.precision.endswith("mixed")'),
            7: ("using_lbfgs", 'type({module}.trainer.optimizers[{module}.active_optimizer]).__name__ == "LBFGS"'),
        },
    ),
}
# These may get a loader's index at this position, and today only if there are several loaders.
_LOADER_INDEX = {
    **{f"{stage}_step": 2 for stage in ("validation", "test", "predict")},
    **{f"on_{stage}_batch_start": 2 for stage in ("validation", "test", "predict")},
    **{f"on_{stage}_batch_end": 3 for stage in ("validation", "test", "predict")},
}


def count_implicit(function: cst.FunctionDef, context: Context) -> int | None:
    """Return the number of parameters before a hook's own, or `None` if the function is no hook."""
    role = find_role(context.program.classes.owner(function), context)
    return {"module": 1, "callback": 3}.get(role or "")


@rule(cst.FunctionDef, *_SIGNATURES, programs="trainer")
def dropped_parameters(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    name, skip, parameters = function.name.value, count_implicit(function, context), list_parameters(function)
    if skip is None or name not in _SIGNATURES or (skip == 3 and not name.startswith("on_")):
        return
    signature, own = _SIGNATURES[name], parameters[skip:]
    first = min(signature.dropped)
    if len(own) <= signature.count and not (len(own) > first and own[first].name.value.endswith("_idx")):
        return
    gone = {own[index]: code for index, (_, code) in signature.dropped.items() if index < len(own)}
    used = {parameter: code for parameter, code in gone.items() if reads_name(function, parameter.name.value, name)}
    advice = f"no {' and no '.join(f'`{parameter.name.value}`' for parameter in gone)}"
    if None in used.values():
        yield context.finding(function.name, "FC563", f"{advice}, and keep what it held yourself")
        return
    module = parameters[skip - 1].name.value
    lines = [f"{parameter.name.value} = {str(code).format(module=module)}" for parameter, code in used.items()]
    names = {parameter.name.value for parameter in gone}

    def change(new: cst.FunctionDef) -> cst.FunctionDef:
        kept = [parameter for parameter in list_parameters(new) if parameter.name.value not in names]
        return with_first_lines(with_parameters(new, kept), lines)

    yield context.finding(function.name, "FC563", advice, change_node(function, change))


@rule(cst.Call, *_SIGNATURES, "manual_backward", "untoggle_optimizer", programs="trainer")
def dropped_arguments(call: cst.Call, context: Context) -> Iterator[Finding]:
    name, owner = last_name(call), receiver(call)
    roles = {find_role_of_value(value, context) for value in context.values(owner)} if owner else set()
    if owner is None or roles.isdisjoint(("module", "callback")) or is_starred(call) or not call.args:
        return
    if name == "untoggle_optimizer":
        if "idx" in last_name(call.args[0].value) or isinstance(call.args[0].value, cst.Integer):
            optimizer = f"{context.source.code(owner)}.trainer.optimizers[{context.source.code(call.args[0].value)}]"
            fix = change_node(call, lambda new: with_arguments(new, [cst.Arg(cst.parse_expression(optimizer))]))
            yield context.finding(call, "FC563", "the optimizer in place of its index", fix)
        return
    if name == "manual_backward":
        signature = _Signature(
            1,
            {1: ("optimizer", None)}
            if "opt" in context.source.code(call.args[-1]).lower() or len(call.args) > 2
            else {},
        )
    else:
        signature = _SIGNATURES[name]
    skip = 2 * ("callback" in roles) + (
        last_name(call.args[0].value) == "self" and last_name(owner) not in ("super", "self")
    )
    keywords = {keyword for keyword, _ in signature.dropped.values()}
    is_old = len(call.args) - skip > signature.count or any(
        "idx" in last_name(arg.value) for index, arg in enumerate(call.args, -skip) if index in signature.dropped
    )
    gone = {
        index + skip
        for index, arg in enumerate(call.args, -skip)
        if (last_name(arg.keyword) in keywords if arg.keyword else is_old and index in signature.dropped)
    }
    if gone:
        fix = change_node(
            call, lambda new: with_arguments(new, [arg for at, arg in enumerate(new.args) if at not in gone])
        )
        yield context.finding(call, "FC563", "today's arguments", fix)


@rule(cst.FunctionDef, *_LOADER_INDEX, programs="trainer")
def loader_index(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    """Today's Trainer insists on the name `dataloader_idx`, and on a default for it."""
    skip, parameters = count_implicit(function, context), list_parameters(function)
    at = _LOADER_INDEX.get(function.name.value, len(parameters)) + (skip or 0)
    if skip is None or at >= len(parameters):
        return
    name = parameters[at].name.value
    is_index = parameters[at].default is None or context.source.code(parameters[at].default or function) in (
        "0",
        "None",
    )
    if not is_index or (name == "dataloader_idx" and parameters[at].default):
        return
    lines = [f"{name} = dataloader_idx"] * (name != "dataloader_idx" and reads_name(function, name))

    def change(new: cst.FunctionDef) -> cst.FunctionDef:
        changed = list(list_parameters(new))
        changed[at] = with_default(changed[at].with_changes(name=cst.Name("dataloader_idx")), "0")
        return with_first_lines(new.with_changes(params=new.params.with_changes(params=changed)), lines)

    is_last = all(parameter.default for parameter in parameters[at + 1 :])
    yield context.finding(
        function.name, "FC563", "`dataloader_idx=0`", change_node(function, change) if is_last else None
    )


@rule(cst.FunctionDef, "transfer_batch_to_device", programs="trainer")
def transfer_index(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    is_hook = find_role(context.program.classes.owner(function), context) in ("module", "data")
    if is_hook and len(list_parameters(function)) == 3 and not isinstance(function.params.star_arg, cst.Param):
        added = with_default(cst.Param(cst.Name("dataloader_idx")), "0")
        fix = change_node(function, lambda new: with_parameters(new, [*list_parameters(new), added]))
        yield context.finding(function.name, "FC563", "`dataloader_idx=0`", fix)


@rule(cst.FunctionDef, "on_train_batch_end", programs="trainer")
def shape_of_batch_outputs(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    skip, parameters, release = count_implicit(function, context), list_parameters(function), context.release
    if (
        skip is None
        or len(parameters) <= skip
        or not reads_name(function, parameters[skip].name.value, function.name.value)
    ):
        return
    is_old = len(parameters) > skip + 3  # A migrated hook has lost its last parameter, and keeps its TODO.
    if is_old and release.nests_batch_outputs:
        yield context.finding(function.name, "FC566", 'it got `outputs[0][0]["minimize"]`. Use `outputs["loss"]`')
    elif is_old and release.reports_undivided_loss and context.facts.mentions("accumulate_grad_batches"):
        yield context.finding(
            function.name, "FC566", "its loss is now divided by `accumulate_grad_batches`. Multiply it"
        )


@rule(cst.Call, "train_dataloader", "val_dataloader", "test_dataloader", programs="trainer")
def lent_loaders(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if (
        context.release.lends_loaders_to_the_model
        and has_role(owner, "module", context)
        and not any(context.program.callees(call))
    ):
        yield context.finding(call, "FC564", f"`trainer.datamodule.{last_name(call)}()`")
