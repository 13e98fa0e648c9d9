"""Put the helper classes in the place of Lightning's own, as the bases of the program's classes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.names import is_trainer
from fabric_compat.migrate.analysis.roles import find_method, find_role
from fabric_compat.migrate.editing.calls import arguments, is_starred, literal
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.editing.functions import has_decorator, with_decorator
from fabric_compat.migrate.editing.replacing import release_import
from fabric_compat.translate.trainer_hardware import HARDWARE_FLAGS

_BASES = {"LightningModule": "PortedModule", "ModelCheckpoint": "PortedCheckpoint", "Trainer": "PortedTrainer"}
_BUILDS_TRAINER = (
    r"from_argparse_args|LightningCLI|build_trainer|PortedTrainer\(|partial\([\w.]*Trainer"
    r"|instantiate\(\s*[\w.\[\"']*trainer"
)
# The parts of the helpers that a program needs only if its text has one of these patterns.
_FEATURES = {
    "any_epoch": r"def on_(any_)?epoch_(start|end)\b",
    "argparse": r"_argparse_args",
    "cli": r"LightningCLI",
    "epoch_end_hook": r"def on_train_epoch_end\(\s*\w+\s*(,\s*outputs\b[^,)]*)?\)",
    "logs": r"(self|module|model)\.log(_dict)?\(",
    "old_log_options": r"sync_dist_op|tbptt_(reduce_fx|pad_token)",
    "several_optimizers": r"optimizer_idx",
    "summaries": r"(training|validation|test)_epoch_end\b|def summarize_|[\"'](log|progress_bar)[\"']",
    "tensorboard": r"\.experiment\b",
    "unified": r"(import|from) lightning(\.pytorch|\s)",
    "worker_seeds": r"seed_everything\([^)]*(,|workers)|LightningCLI|PL_SEED_WORKERS",
}


def use_helper(name: str, place: cst.CSTNode, context: Context, editor: Editor) -> str:
    """Return the name of one of the Trainer's helpers, which gets the features that the whole program needs."""
    features = [feature for feature, pattern in _FEATURES.items() if context.facts.mentions(pattern)]
    return editor.helper(name, place, *features, *["distributed"] * _may_be_distributed(context))


def use_class(node: cst.BaseExpression, name: str, context: Context, editor: Editor) -> None:
    """Write a helper in the place of a reference to one of Lightning's classes."""
    release_import(node, editor)
    editor.rename(node, use_helper(name, node, context, editor))


def _replace_base(node: cst.BaseExpression, name: str, context: Context, editor: Editor) -> None:
    use_class(node, name, context, editor)
    if not builds_trainer(context):  # Whoever trains the model needs the class.
        use_helper("PortedTrainer", node, context, editor)


def builds_trainer(context: Context) -> bool:
    """Return whether the program builds its Trainer in a way that a migration can see."""
    return bool(context.facts.trainer_calls) or context.facts.mentions(_BUILDS_TRAINER)


def _may_be_distributed(context: Context) -> bool:
    def has_one_device(call: cst.Call) -> bool:
        values = [
            literal(node) for name, node in arguments(call).items() if name in HARDWARE_FLAGS and name != "precision"
        ]
        return not is_starred(call) and all(value in (None, 0, 1, "cpu") for value in values)

    calls = context.facts.trainer_calls
    return not calls or not all(map(has_one_device, calls)) or context.facts.mentions("_argparse_args|LightningCLI")


@rule(cst.ClassDef, programs="trainer")
def bases(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    for base in cls.bases:
        for path in context.paths(base.value)[:1]:
            helper = (
                _BASES.get(path.rpartition(".")[2]) if path.startswith(("lightning.", "pytorch_lightning.")) else None
            )
            if helper and (helper != "PortedTrainer" or is_trainer(path)):
                fix = partial(_replace_base, base.value, helper, context)
                yield context.finding(base.value, "FC565", f"the helper `{helper}`", fix)
    is_module = all(find_method(cls, name, context) for name in ("training_step", "configure_optimizers"))
    is_foreign = any(
        not base.startswith(("torch.", "builtins.", "abc.", "typing."))
        for base in context.program.classes.outside_bases(cls)
    )
    if is_module and is_foreign and find_role(cls, context) is None:
        advice = "`pl.LightningModule` as its last base if it is one, and migrate again"
        yield context.finding(cls.name, "FC565", advice)


@rule(cst.Module, programs="trainer")
def trainer_out_of_sight(_: cst.Module, context: Context) -> Iterator[Finding]:
    """A model relies on the helper's Trainer, so one that is built elsewhere is reported, once for the program."""
    classes = context.program.classes
    models = (
        cls for cls in classes.all if any(base.endswith("LightningModule") for base in classes.outside_bases(cls))
    )
    first = next((cls for cls in models if find_method(cls, "training_step", context)), None)
    if first is not None and first in context.source.order and not builds_trainer(context):
        advice = "the helper `PortedTrainer` to train it, which calls its old hooks and keeps its numbers"
        yield context.finding(first.name, "FC504", advice, old=f"The Trainer of {first.name.value}")


@rule(cst.FunctionDef, "setup", "prepare_data", programs="trainer")
def data_hooks_ran_once(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    is_data = find_role(context.program.classes.owner(function), context) == "data"
    if is_data and context.release.runs_data_hooks_once and not has_decorator(function, "once_per_stage"):

        def fix(editor: Editor) -> None:
            helper = use_helper("once_per_stage", function, context, editor)
            editor.change(function, lambda new: with_decorator(new, helper))

        yield context.finding(function.name, "FC566", "it ran only once. Use the helper `once_per_stage`", fix)
