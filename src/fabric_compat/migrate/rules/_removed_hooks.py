"""The hooks that the Trainer no longer calls, and a callback's state in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from fabric_compat.config.trainer_names import REMOVED_HOOKS, list_releases_calling
from fabric_compat.migrate._rule import Context, Finding, change_node, rename_node, rule
from fabric_compat.migrate.analysis.roles import find_method, find_role, list_family, list_methods, list_own_lineage
from fabric_compat.migrate.analysis.values import Defined
from fabric_compat.migrate.editing.calls import last_name, make_call, walk
from fabric_compat.migrate.editing.editor import Editor, Fix
from fabric_compat.migrate.editing.functions import list_parameters, reads_name, with_first_lines, with_parameters
from fabric_compat.migrate.rules._hook_signatures import count_implicit

_STAGES = ("training", "validation", "test")
# The helpers call these under their new names, at the moments of the old Trainer.
_RENAMED = {
    **{f"{stage}_epoch_end": f"summarize_{stage}" for stage in _STAGES},
    **{f"on_epoch_{end}": f"on_any_epoch_{end}" for end in ("start", "end")},
}
_STEP_ENDS = {f"{stage}_step_end": f"finish_{stage}_step" for stage in _STAGES}
# Each of these becomes another of Lightning's hooks, which has these further parameters.
_SUCCESSORS = {
    "on_batch_start": ("on_train_batch_start", ("batch", "batch_idx")),
    "on_batch_end": ("on_train_batch_end", ("outputs", "batch", "batch_idx")),
    "on_pretrain_routine_start": ("on_fit_start", ()),
    "on_pretrain_routine_end": ("on_fit_start", ()),
    "on_keyboard_interrupt": ("on_exception", ("exception",)),
}


@rule(cst.FunctionDef, *REMOVED_HOOKS, programs="any")
def removed_hooks(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    name, cls = function.name.value, context.program.classes.owner(function)
    if cls is None or name not in REMOVED_HOOKS or count_implicit(function, context) is None:
        return
    if not context.facts.has_old_trainer:
        if context.facts.trainer_calls or not context.facts.has_lite:
            yield context.finding(function.name, "FC561", REMOVED_HOOKS[name])
    elif context.release.name not in list_releases_calling(name):
        return  # It was an ordinary method in that release too.
    elif name in _RENAMED:
        advice = f"`{_RENAMED[name]}`, which the helper `PortedTrainer` calls"
        yield context.finding(function.name, "FC561", advice, rename_node(function.name, _RENAMED[name]))
    elif name in _STEP_ENDS and (fix := _call_from_step(function, cls, context)):
        yield context.finding(function.name, "FC561", f"`{_STEP_ENDS[name]}`, called by the step", fix)
    elif name in _SUCCESSORS and (fix := _move_to_successor(function, cls, context)):
        yield context.finding(function.name, "FC561", f"`{_SUCCESSORS[name][0]}`", fix)
    else:
        yield context.finding(function.name, "FC561", REMOVED_HOOKS[name])


@rule(cst.Attribute, *_RENAMED, programs="trainer")
def calls_of_renamed_hooks(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    name = node.attr.value
    if name not in _RENAMED or context.release.name not in list_releases_calling(name):
        return
    methods = [value.node for value in context.values(node) if isinstance(value, Defined)]
    is_hook = any(isinstance(method, cst.FunctionDef) and count_implicit(method, context) for method in methods)
    statement = context.source.parents[context.source.parents[node]]
    if (
        last_name(node.value) == "super"
        and not methods
        and find_role(context.source.enclosing(node, cst.ClassDef), context)
    ):
        # Lightning's own method did nothing.
        call = context.source.parents[node]
        fix = (
            change_node(statement, lambda _: cst.Pass())
            if isinstance(statement, cst.Expr)
            else change_node(call, lambda _: cst.Name("None"))
        )
        yield context.finding(node, "FC561", "no such call", fix)
    elif is_hook or (
        not methods
        and name.endswith("_epoch_end")
        and not name.startswith("on_")
        and last_name(node.value) in ("self", "model")
    ):
        yield context.finding(node, "FC561", f"`{_RENAMED[name]}`", rename_node(node.attr, _RENAMED[name]))


def _is_referenced(name: str, context: Context) -> bool:
    return context.facts.mentions(rf"\.{name}\b")


def _call_from_step(function: cst.FunctionDef, cls: cst.ClassDef, context: Context) -> Fix | None:
    """Pass what the step returns through the old hook, if one class defines both and nothing else calls them."""
    name, family = function.name.value, list_family(cls, context)
    step = find_method(cls, step_name := name.removesuffix("_end"), context)
    is_alone = len(list_methods(family, step_name, context)) == len(list_methods(family, name, context)) == 1
    if step is None or not is_alone or _is_referenced(name, context) or _is_referenced(step_name, context):
        return None
    results = context.program.list_returned(step)
    if not results or not list_parameters(step):
        return None
    hook = f"{list_parameters(step)[0].name.value}.{_STEP_ENDS[name]}"
    returns_nothing = not context.program.list_returned(function)

    def pass_through(new: cst.BaseExpression) -> cst.BaseExpression:
        is_bare = isinstance(new, cst.Tuple) and not new.lpar
        return make_call(hook, new.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if is_bare else new)

    def return_argument(new: cst.FunctionDef) -> cst.FunctionDef:
        last = cst.parse_statement(f"return {list_parameters(new)[1].name.value}")
        block = cst.ensure_type(with_first_lines(new, ["pass"]).body, cst.IndentedBlock)
        start = int(new.get_docstring() is not None)
        return new.with_changes(body=block.with_changes(body=[*block.body[:start], *block.body[start + 1 :], last]))

    def fix(editor: Editor) -> None:
        editor.rename(function.name, _STEP_ENDS[name])
        if returns_nothing:  # The Trainer then kept the step's own result.
            editor.change(function, return_argument)
        for result in results:
            editor.change(result, pass_through)

    has_bare_return = any(isinstance(node, cst.Return) and node.value is None for node in walk(function))
    return None if has_bare_return or len(list_parameters(function)) != 2 else fix


def _move_to_successor(function: cst.FunctionDef, cls: cst.ClassDef, context: Context) -> Fix | None:
    """Rename the hook, or call it from its successor if the class has that too."""
    name, family = function.name.value, list_family(cls, context)
    successor, added = _SUCCESSORS[name]
    own = [parameter.name.value for parameter in list_parameters(function)]
    rivals = [old for old, (new, _) in _SUCCESSORS.items() if new == successor and list_methods(family, old, context)]
    existing = list_methods(family, successor, context)
    is_inherited = any(
        base.rpartition(".")[2] not in ("Callback", "LightningModule", "PortedModule", "object", "ABC")
        for base in context.program.classes.outside_bases(cls)
    )
    if (
        _is_referenced(name, context)
        or len(own) != count_implicit(function, context)
        or is_inherited
        or len(rivals) > 1
    ):
        return None
    if not existing and not any(reads_name(function, parameter) for parameter in added):
        guard = ["if not isinstance(exception, KeyboardInterrupt):\n    return\n"] * (name == "on_keyboard_interrupt")

        def rename(new: cst.FunctionDef) -> cst.FunctionDef:
            parameters = [*list_parameters(new), *(cst.Param(cst.Name(parameter)) for parameter in added)]
            return with_first_lines(with_parameters(new, parameters), guard).with_changes(name=cst.Name(successor))

        return change_node(function, rename)
    if existing != [find_method(cls, successor, context)] or name == "on_keyboard_interrupt":
        return None
    theirs = [parameter.name.value for parameter in list_parameters(existing[0])][: len(own)]
    if len(theirs) < len(own):
        return None

    def fix(editor: Editor) -> None:
        editor.rename(function.name, f"_{name}")
        editor.change(existing[0], partial(with_first_lines, lines=[f"{theirs[0]}._{name}({', '.join(theirs[1:])})"]))

    return fix


@rule(cst.FunctionDef, "on_save_checkpoint", "on_load_checkpoint", programs="trainer")
def state_of_a_callback(function: cst.FunctionDef, context: Context) -> Iterator[Finding]:
    cls, name = context.program.classes.owner(function), function.name.value
    if cls is None or find_role(cls, context) != "callback" or not context.release.stores_returned_callback_state:
        return
    savers = list_methods(list_own_lineage(cls, context), "on_save_checkpoint", context)
    parameters, is_saving = list_parameters(function), name == "on_save_checkpoint"
    if not any(map(context.program.list_returned, savers)):
        if is_saving and len(parameters) == 3:
            added = cst.Param(cst.Name("checkpoint"))
            fix = change_node(function, lambda new: with_parameters(new, [*list_parameters(new), added]))
            yield context.finding(function.name, "FC563", "a last parameter `checkpoint`", fix)
        return
    successor = "state_dict" if is_saving else "load_state_dict"
    gone = parameters[1:] if is_saving else parameters[1:-1]
    is_plain = not (_is_referenced(name, context) or list_methods(list_family(cls, context), successor, context))
    is_plain = is_plain and not any(reads_name(function, parameter.name.value) for parameter in gone)
    names = {parameter.name.value for parameter in gone}

    def change(new: cst.FunctionDef) -> cst.FunctionDef:
        kept = [parameter for parameter in list_parameters(new) if parameter.name.value not in names]
        return with_parameters(new, kept).with_changes(name=cst.Name(successor))

    advice = f"it no longer carries the callback's state. Use `{successor}`"
    yield context.finding(function.name, "FC566", advice, change_node(function, change) if is_plain else None)
