"""The arguments of Lightning's own callbacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import libcst as cst

from fabric_compat.config.trainer_behaviour import guess_mode, guess_stopping_mode
from fabric_compat.config.trainer_names import (
    CHECKPOINT_INTERVALS,
    CHECKPOINT_POSITIONS,
    CHECKPOINT_POSITIONS_WITH_FILEPATH,
    STOPPING_POSITIONS,
)
from fabric_compat.migrate._rule import Context, Finding, rewrite_keywords, rule
from fabric_compat.migrate.editing.calls import (
    NOT_LITERAL,
    arguments,
    is_starred,
    last_name,
    literal,
    positions,
    with_arguments,
)
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.rules._ported import use_helper

_RENAMED = dict.fromkeys(CHECKPOINT_INTERVALS, "every_n_epochs")
_ORDERS = {"ModelCheckpoint": CHECKPOINT_POSITIONS, "EarlyStopping": STOPPING_POSITIONS}


@rule(cst.Call, *_ORDERS, programs="trainer")
def callback_arguments(call: cst.Call, context: Context) -> Iterator[Finding]:
    kinds = [
        path.rpartition(".")[2]
        for path in context.paths(call.func)
        if path.startswith(("lightning.", "pytorch_lightning."))
    ]
    if not kinds or kinds[0] not in _ORDERS:
        return
    takes_filepath = kinds[0] == "ModelCheckpoint" and context.release.takes_checkpoint_filepath
    places = positions(call, CHECKPOINT_POSITIONS_WITH_FILEPATH if takes_filepath else _ORDERS[kinds[0]])
    given = {name: call.args[index].value for name, index in places.items()}
    names: dict[int, str | None] = {places[old]: new for old, new in _RENAMED.items() if old in places}
    names |= {
        places[name]: None for name in ("save_top_k", "prefix") if name in given and literal(given[name]) in (None, "")
    }
    values = (
        _choose_mode(kinds[0], given, context) if context.release.guesses_monitor_mode and not is_starred(call) else {}
    )
    names |= {places["mode"]: "mode"} if values and "mode" in places else {}
    # Today's positions differ after `save_top_k`, which may also be removed here.
    if takes_filepath or (kinds[0] == "ModelCheckpoint" and _is_positional("save_top_k", places, call)):
        names = {index: name for name, index in places.items() if not call.args[index].keyword} | names
    if "prefix" in places and places["prefix"] not in names:
        yield context.finding(given["prefix"], "FC502", "the prefix as a part of `filename`", old="prefix=")
    if names or values:
        yield context.finding(
            call, "FC502", "today's keywords, and an explicit `mode`", rewrite_keywords(call, names, values)
        )
    if "filepath" in places:

        def fix(editor: Editor) -> None:
            helper = use_helper("split_filepath", call, context, editor)

            def split(new: cst.Call) -> cst.Call:
                path = next(arg for arg in new.args if last_name(arg.keyword) == "filepath")
                spread = cst.Arg(cst.Call(cst.Name(helper), [cst.Arg(path.value)]), star="**", comma=path.comma)
                return with_arguments(new, [spread if arg is path else arg for arg in new.args])

            editor.change(call, split)

        yield context.finding(
            given["filepath"],
            "FC502",
            "`dirpath` and `filename`, from the helper `split_filepath`",
            fix,
            old="filepath=",
        )


def _is_positional(name: str, places: Mapping[str, int], call: cst.Call) -> bool:
    return name in places and not call.args[places[name]].keyword


def _choose_mode(kind: str, given: dict[str, cst.BaseExpression], context: Context) -> dict[str, str]:
    """Write out the mode that the old releases guessed from the monitored name."""
    is_auto = "mode" in given and literal(given["mode"]) == "auto"
    if "mode" in given and not is_auto:
        return {}
    monitor = literal(given["monitor"]) if "monitor" in given else None
    is_stopping = kind == "EarlyStopping"
    if monitor is NOT_LITERAL:
        name = f"str({context.source.code(given['monitor'])})"
        is_exact = is_stopping and context.release.stops_upwards_for_acc_alone
        test = f'{name} == "acc"' if is_exact else f'"acc" in {name} or {name}.startswith("fmeasure")'
        return {"mode": f'"max" if {test} else "min"'}
    mode = guess_stopping_mode(str(monitor), context.release) if is_stopping else guess_mode(str(monitor))
    return {"mode": f'"{mode}"'} if mode == "max" or is_auto else {}


@rule(
    cst.FunctionDef,
    "on_train_batch_end",
    "on_train_epoch_end",
    "training_epoch_end",
    "validation_epoch_end",
    programs="trainer",
)
def rate_read_before_schedulers(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    code = context.source.code(function.body)
    reads_rate = "param_groups" in code or "get_last_lr" in code
    if context.release.steps_schedulers_after_validation and reads_rate and context.facts.mentions("lr_scheduler"):
        yield context.finding(
            function.name, "FC566", "it ran before the schedulers stepped, and now sees the next rate"
        )


# The field of the releases on which a callback behaved differently, and how.
_CHANGED = {
    "ModelPruning": (
        "keeps_weights_after_pruning",
        "a lottery ticket never put the first weights back. Pass `use_lottery_ticket_hypothesis=False` for that",
    ),
    "BasePredictionWriter": (
        "nests_written_predictions",
        "with one loader, `write_on_epoch_end` now gets that loader's list, without a list around it",
    ),
    **dict.fromkeys(
        ("BaseFinetuning", "BackboneFinetuning"),
        ("tracks_frozen_batch_norm", "a frozen batch norm now stops updating its statistics"),
    ),
}


@rule(cst.Call, "ModelPruning", "BackboneFinetuning", programs="trainer")
def changed_callbacks(call: cst.Call, context: Context) -> Iterator[Finding]:
    option = arguments(call).get("use_lottery_ticket_hypothesis")
    if option is None or literal(option) is not False:
        yield from _report_change(call.func, context)


@rule(cst.ClassDef, programs="trainer")
def changed_base_callbacks(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    for base in cls.bases:
        yield from _report_change(base.value, context)


def _report_change(name: cst.BaseExpression, context: Context) -> Iterator[Finding]:
    for path in context.paths(name):
        field, change = _CHANGED.get(path.rpartition(".")[2], ("", ""))
        if field and path.startswith(("lightning.", "pytorch_lightning.")) and getattr(context.release, field):
            yield context.finding(name, "FC566", change)
            return
