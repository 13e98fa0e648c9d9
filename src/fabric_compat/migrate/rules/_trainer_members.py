"""The attributes and methods of the Trainer and of its models that are gone, or that now mean something else."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.config.trainer_names import DATA_MODULE_ARGUMENTS, DATA_MODULE_FLAGS, MOVED_ATTRIBUTES
from fabric_compat.migrate._rule import Context, Finding, change_node, rewrite_keywords, rule
from fabric_compat.migrate.analysis.roles import has_role, is_call_on_trainer, is_trainer_object
from fabric_compat.migrate.editing.calls import last_name, literal, make_call
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.rules._ported import use_helper

# The code for each removed attribute. `{}` stands for the Trainer.
_REPLACED = {
    **{name: f"{{}}.{path}" for name, path in MOVED_ATTRIBUTES.items()},
    "num_gpus": '({0}.num_devices if {0}.strategy.root_device.type == "cuda" else 0)',
    "root_gpu": "{}.strategy.root_device.index",
    "data_parallel_device_ids": '({0}.device_ids if {0}.strategy.root_device.type == "cuda" else None)',
    "on_gpu": '({}.strategy.root_device.type == "cuda")',
    "lr_schedulers": "[vars(config) for config in {}.lr_scheduler_configs]",
    "weights_save_path": "{}.default_root_dir",
    "use_amp": '{}.precision.endswith("mixed")',
}
# What today's Trainer has. A test compares this with Lightning.
TRAINER_MEMBERS = frozenset(
    """accelerator accumulate_grad_batches barebones callback_metrics callbacks check_val_every_n_epoch
    checkpoint_callback checkpoint_callbacks ckpt_path current_epoch datamodule default_root_dir device_ids
    distributed_sampler_kwargs early_stopping_callback early_stopping_callbacks enable_validation
    estimated_stepping_batches evaluating fast_dev_run fit fit_loop global_rank global_step gradient_clip_algorithm
    gradient_clip_val init_module interrupted is_global_zero is_last_batch lightning_module limit_predict_batches
    limit_test_batches limit_train_batches limit_val_batches local_rank log_dir log_every_n_steps logged_metrics logger
    loggers lr_scheduler_configs max_epochs max_steps min_epochs min_steps model node_rank num_devices num_nodes
    num_predict_batches num_sanity_val_batches num_sanity_val_steps num_test_batches num_training_batches
    num_val_batches optimizers overfit_batches precision precision_plugin predict predict_dataloaders predict_loop
    predicting print profiler progress_bar_callback progress_bar_metrics received_sigterm
    reload_dataloaders_every_n_epochs sanity_checking save_checkpoint scaler should_stop state strategy test
    test_dataloaders test_loop testing train_dataloader training val_check_batch val_check_interval val_dataloaders
    validate validate_loop validating world_size""".split()  # noqa: SIM905
)
_KEPT_BY_HELPERS = ("add_argparse_args", "from_argparse_args", "resume_from_checkpoint", "_logger_connector")
_ADVICE = {
    "slurm_job_id": "`SLURMEnvironment.job_id()`",
    "progress_bar_dict": "`trainer.progress_bar_metrics`, which has no `loss` and no `v_num`",
    **dict.fromkeys(("tune", "tuner"), "`Tuner(trainer)`"),
    **dict.fromkeys(("gpus", "tpu_cores"), "`trainer.device_ids`"),
}
_KEYWORDS = {
    "train_dataloader": "train_dataloaders",
    "test_dataloaders": "dataloaders",
    "val_dataloaders": "dataloaders",
}
_GONE_FROM_MODELS = {
    **dict.fromkeys(("use_ddp", "use_ddp2", "use_dp", "use_tpu"), "`trainer.strategy`"),
    **dict.fromkeys(("use_amp", "precision"), "`trainer.precision`"),
    **dict.fromkeys(("summarize", "model_size"), "`ModelSummary(model)`"),
    **dict.fromkeys(("write_prediction", "write_prediction_dict"), "`BasePredictionWriter`"),
    "datamodule": "`trainer.datamodule`",
    "truncated_bptt_steps": "manual optimization",
}
_GONE_FROM_DATA_MODULES = (*DATA_MODULE_ARGUMENTS, *DATA_MODULE_FLAGS, "size")
_OWN_ATTRIBUTE = "an attribute that your data module sets itself"
_OWN_PARAMETER = rf"def __init__\([^)]*\b({'|'.join(DATA_MODULE_ARGUMENTS)})\b"


def _is_stored(node: cst.Attribute, context: Context) -> bool:
    parent = context.source.parents[node]
    is_changed = isinstance(parent, cst.AugAssign) and parent.target is node
    return is_changed or node in context.program.stores.get(node.attr.value, ())


@rule(cst.Attribute, programs="trainer")
def trainer_attributes(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name, owner = node.attr.value, node.value
    if (
        "trainer" not in last_name(owner).lower()
        or last_name(owner)[0].isupper()
        or not is_trainer_object(owner, context)
    ):
        return
    if context.source.enclosing(node, cst.ImportFrom) or context.source.enclosing(node, cst.Import):
        return
    if name in ("global_step", "current_epoch", "max_steps", "max_epochs", "min_epochs") and _is_stored(node, context):
        yield context.finding(node, "FC564", "an argument of the Trainer, or the counters of `trainer.fit_loop`")
    elif name in _REPLACED and not _is_stored(node, context):
        code = _REPLACED[name].format(context.source.code(owner))
        yield context.finding(node, "FC564", f"`{code}`", lambda editor: editor.rename(node, code))
    elif name in TRAINER_MEMBERS:
        yield from _keep_old_value(node, context)
    elif name not in _KEPT_BY_HELPERS and not name.startswith("__") and not _is_programs_own(name, context):
        yield context.finding(node, "FC564", _ADVICE.get(name, "what today's Trainer has in its place"))


def _is_programs_own(name: str, context: Context) -> bool:
    return context.facts.mentions(rf"(?i)trainer\.{name}\s*=[^=]|def {name}\(") or (
        context.facts.mentions(r"class \w+\([\w.]*Trainer\)") and name in context.program.stores
    )


def _keep_old_value(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name, release, source = node.attr.value, context.release, context.source
    parent = source.parents[node]
    is_indexed = isinstance(parent, (cst.Subscript, cst.For, cst.CompFor)) or last_name(source.parents[parent]) in (
        "len",
        "enumerate",
    )
    helper, takes_trainer = {
        "global_step": ("old_global_step" * release.counts_batches_as_steps, True),
        "max_steps": ("old_max_steps" * release.has_none_for_no_max_steps, True),
        "precision": ("shorten_precision" * (last_name(parent) != "endswith"), False),
        **dict.fromkeys(("val_dataloaders", "test_dataloaders"), ("list_loaders" * is_indexed, False)),
    }.get(name, ("", False))
    if helper and not last_name(source.parents[parent]).endswith(helper) and not _is_stored(node, context):

        def fix(editor: Editor) -> None:
            function = use_helper(helper, node, context, editor)
            editor.change(node, lambda new: make_call(function, new.value if takes_trainer else new))

        yield context.finding(node, "FC566", f"it has another value. Use the helper `{helper}`", fix)
    elif name == "train_dataloader" and release.wraps_training_loader and isinstance(parent, cst.Attribute):
        outer = source.parents[parent] if parent.attr.value == "dataset" else parent
        if isinstance(outer, cst.Attribute) and outer.attr.value == ("loaders" if outer is parent else "datasets"):
            advice = f"`{source.code(outer.value)}`, since the loader is no longer wrapped"
            yield context.finding(outer, "FC564", advice, change_node(outer, lambda new: new.value))
    elif name == "accelerator" and isinstance(parent, cst.Attribute) and parent.attr.value != "get_device_stats":
        yield context.finding(parent, "FC564", "`trainer.strategy`")


@rule(cst.Call, "fit", "validate", "test", programs="trainer")
def loader_keywords(call: cst.Call, context: Context) -> Iterator[Finding]:
    given = {index: last_name(arg.keyword) for index, arg in enumerate(call.args)}
    kept = "val_dataloaders" if last_name(call) == "fit" else ""
    names = {index: _KEYWORDS[name] for index, name in given.items() if name in _KEYWORDS and name != kept}
    if names and is_call_on_trainer(call, context):
        advice = ", ".join(f"`{name}=`" for name in names.values())
        yield context.finding(call, "FC301", advice, rewrite_keywords(call, names, {}), old=f"{given[min(names)]}=")


@rule(cst.Attribute, *_GONE_FROM_MODELS, programs="trainer")
def model_attributes(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name = node.attr.value
    is_own = name != "truncated_bptt_steps" and _is_defined(name, context)
    if name in _GONE_FROM_MODELS and not is_own and has_role(node.value, "module", context):
        yield context.finding(node, "FC564", _GONE_FROM_MODELS[name])


@rule(cst.Attribute, *_GONE_FROM_DATA_MODULES, programs="trainer")
def data_module_attributes(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name = node.attr.value
    if name in _GONE_FROM_DATA_MODULES and has_role(node.value, "data", context) and not _is_defined(name, context):
        yield context.finding(node, "FC564", _OWN_ATTRIBUTE)


@rule(cst.Call, programs="trainer")
def data_module_arguments(call: cst.Call, context: Context) -> Iterator[Finding]:
    """Report arguments that reach the constructor of `LightningDataModule`, which no longer has any."""
    if not call.args:
        return
    cls = context.source.enclosing(call, cst.ClassDef)
    if last_name(call) == "__init__" and cls is not None:
        reaches_base = any(last_name(base.value) == "LightningDataModule" for base in cls.bases)
    else:
        is_old = any(last_name(arg.keyword) in DATA_MODULE_ARGUMENTS for arg in call.args)
        reaches_base = is_old and has_role(call, "data", context) and not context.facts.mentions(_OWN_PARAMETER)
    if reaches_base and any(not arg.star for arg in call.args):
        yield context.finding(call, "FC564", _OWN_ATTRIBUTE)


def _is_defined(name: str, context: Context) -> bool:
    return context.facts.mentions(rf"\.{name}\s*=[^=]|def {name}\(|\n\s+{name} = ")


@rule(cst.Assign, programs="trainer")
def assigned_hyperparameters(assignment: cst.Assign, context: Context) -> Iterator[Finding]:
    target = assignment.targets[0].target
    if not (isinstance(target, cst.Attribute) and target.attr.value == "hparams"):
        return
    if has_role(target.value, "module", context) or has_role(target.value, "data", context):
        function = context.source.enclosing(assignment, cst.FunctionDef)
        is_plain = function is not None and function.name.value == "__init__" and len(assignment.targets) == 1
        method = f"{context.source.code(target.value)}.save_hyperparameters"
        fix = change_node(assignment, lambda new: cst.Expr(make_call(method, new.value), semicolon=new.semicolon))
        yield context.finding(target, "FC564", "`save_hyperparameters(...)` in `__init__`", fix if is_plain else None)


@rule(cst.Attribute, "__version__", programs="trainer")
def version_test(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    if not any(path in ("lightning", "lightning.pytorch", "pytorch_lightning") for path in context.paths(node.value)):
        return
    statement = context.source.statement_of(node)
    code = context.source.code(getattr(statement, "test", statement))
    bounds = [(int(major), int(minor)) for major, minor in re.findall(r"[\"'](\d)\.(\d+)", code)]
    own = tuple(map(int, context.release.name.split(".")))
    is_tested = re.search(r"[<>]|[=!]=|split|startswith", code)
    if is_tested and not (bounds and max(bounds) <= own and re.search(r"<(?!=)|>=", code)):
        yield context.finding(
            node, "FC566", "it is 2 now, so a test of it may go the other way. Keep the branch that you want"
        )


@rule(cst.SimpleString, programs="trainer")
def class_named_in_text(string: cst.SimpleString, context: Context) -> Iterator[Finding]:
    """Configurations in Python name their classes by text."""
    if "lightning." not in string.value or not isinstance(text := literal(string), str):
        return
    if re.fullmatch(r"(pytorch_)?lightning\.[\w.]*TestTubeLogger", text):

        def fix(editor: Editor) -> None:
            helper = use_helper("TestTubeLogger", string, context, editor)
            editor.rename(string, f'{helper}.__module__ + ".{helper}"')

        yield context.finding(string, "FC500", "the helper `TestTubeLogger`", fix)
