"""Find the spellings of the Trainer that only some 1.x releases had, in the source or in a call's arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from fabric_compat.config.series import SERIES, list_series
from fabric_compat.config.trainer_arguments import NEWER_ARGUMENTS, list_releases_with
from fabric_compat.config.trainer_names import (
    HARDWARE_ARGUMENTS,
    REMOVED_ARGUMENTS,
    REMOVED_HOOKS,
    list_releases_calling,
)

Releases = tuple[str, ...]
# The text of a spelling, the releases that had it, and its place.
Found = tuple[str, Releases, ast.AST]

_ALL_OLD = list_series("1.0", "1.9")
_PACKAGE = r"(?:pytorch_lightning|lightning)\b[\w.]*"
# Each pattern matches the end of an imported name.
_IMPORTS = {
    r"metrics\b.*": list_series("1.0", "1.4"),
    r"TestTubeLogger": list_series("1.0", "1.6"),
    r"(?:DDP\w*|DeepSpeed|DataParallel)Plugin": list_series("1.0", "1.7"),
    r"LightningLoggerBase|core\.lightning\.\w+|utilities\.cli\.\w+": list_series("1.0", "1.8"),
}
_CHECKPOINT_KEYWORDS = {
    "filepath": list_series("1.0", "1.1"),
    "prefix": list_series("1.0", "1.2"),
    "period": list_series("1.0", "1.4"),
    "every_n_val_epochs": list_series("1.3", "1.5"),
}
# A hook that still exists, a parameter that it has lost, and the releases that passed it.
_PARAMETERS = {
    **{(hook, "optimizer_idx"): _ALL_OLD for hook in ("training_step", "optimizer_step", "optimizer_zero_grad")},
    **{(f"on_train_batch_{end}", "dataloader_idx"): list_series("1.0", "1.6") for end in ("start", "end")},
    ("on_train_epoch_end", "outputs"): list_series("1.0", "1.4"),
}


def find_argument_releases(name: str, value: object) -> Releases | None:
    """Return the releases whose Trainer took an argument, or `None` if today's Trainer takes it too."""
    if name in REMOVED_ARGUMENTS or name in HARDWARE_ARGUMENTS:
        return list_releases_with(name)
    if name == "accelerator" and isinstance(value, str) and re.match("d?dp|horovod", value):
        return list_series("1.0", "1.6")
    if value is None and name in ("accelerator", "strategy", "devices"):
        return list_releases_with(name)
    return list_series("1.0", "1.6") if value is None and name == "max_steps" else None


def find_release_accepting(arguments: Mapping[str, object]) -> str | None:
    """Return the newest release with the most of a call's old arguments, or `None` if it has only today's."""
    spans = list(filter(None, map(find_argument_releases, arguments, arguments.values())))
    return max(reversed(SERIES), key=lambda series: sum(series in span for span in spans)) if spans else None


def find_trainer_spellings(nodes: Sequence[ast.AST], resolve: Callable[[ast.AST], str]) -> Iterator[Found]:
    """Yield the spellings among a file's nodes. `resolve` returns the dotted name that an expression refers to."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from ((name, span, node) for end, span in _IMPORTS.items() if _is_lightnings(name, end))
        elif isinstance(node, ast.Call):
            yield from _find_in_call(node, resolve(node.func))
        elif isinstance(node, ast.ClassDef):
            is_known = any(_is_lightnings(resolve(base), r"LightningModule|Callback") for base in node.bases)
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            if is_known or (node.bases and any(method.name == "training_step" for method in methods)):
                yield from _find_in_methods(methods, is_known)


def _is_lightnings(name: str, ending: str) -> bool:
    return re.fullmatch(rf"{_PACKAGE}\.(?:{ending})", name) is not None


def _find_in_call(call: ast.Call, name: str) -> Iterator[Found]:
    keywords = {word.arg: getattr(word.value, "value", ...) for word in call.keywords if word.arg}
    if helper := re.fullmatch(rf"{_PACKAGE}\.(Trainer\.(?:add|from)_argparse_args)", name):
        yield helper[1], _ALL_OLD, call
    if helper or _is_lightnings(name, "Trainer"):
        for keyword, value in keywords.items():
            releases = find_argument_releases(keyword, value) or (*list_releases_with(keyword), "2")
            if keyword in NEWER_ARGUMENTS or len(releases) > 1:
                yield f"Trainer({keyword}=)", releases, call
    elif _is_lightnings(name, "ModelCheckpoint"):
        for keyword in keywords.keys() & _CHECKPOINT_KEYWORDS.keys():
            yield f"ModelCheckpoint({keyword}=)", _CHECKPOINT_KEYWORDS[keyword], call


def _find_in_methods(methods: Sequence[ast.FunctionDef], is_lightnings: bool) -> Iterator[Found]:
    """A method that the class calls itself, or a parameter with a default, works today and so says nothing."""
    attributes = [node for method in methods for node in ast.walk(method) if isinstance(node, ast.Attribute)]
    own = [node for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"]
    for method in methods:
        is_hook = is_lightnings or (method.name.endswith("_epoch_end") and not method.name.startswith("on_"))
        if is_hook and method.name in REMOVED_HOOKS and all(node.attr != method.name for node in own):
            yield method.name, list_releases_calling(method.name), method
        required = method.args.args[: len(method.args.args) - len(method.args.defaults)]
        for parameter in method.args.args if method.name == "training_step" else required:
            if releases := _PARAMETERS.get((method.name, parameter.arg)):
                yield f"{method.name}({parameter.arg})", releases, method
    for node in own:
        if is_lightnings and node.attr == "hparams" and isinstance(node.ctx, ast.Store):
            yield "self.hparams =", list_series("1.0", "1.2"), node
