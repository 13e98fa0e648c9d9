"""Finds the spellings in a program's source that only some releases of Lightning had.

A wrong release changes a program's numbers without a word. So a spelling selects a release only if nothing else
explains it, and the other spellings can only rule releases out.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from fabric_compat.config.project import format_path
from fabric_compat.config.series import list_series
from fabric_compat.config.trainer_spellings import find_trainer_spellings
from fabric_compat.utils.package_names import FABRIC_CLASS
from fabric_compat.utils.syntax import list_bound_imports, list_nodes, resolve_name

MAX_PARSED_BYTES = 300_000

_LITE_OF_1_8 = r"lightning[._]lite|lightning\.LightningLite"
# Each pattern matches the beginning of an imported name.
_IMPORTS = {
    _LITE_OF_1_8: ("1.8",),
    r"(pytorch_lightning|lightning\.pytorch)\.lite": list_series("1.5", "1.9"),
    r"pytorch_lightning\.strategies": list_series("1.6", "2"),
    r"lightning\.pytorch": list_series("1.8", "2"),
    rf"lightning[._]fabric|{FABRIC_CLASS.pattern}": list_series("1.9", "2"),
    r"(pytorch_)?lightning[\w.]*\.(ModelParallelStrategy|XLAFSDPStrategy|SingleDeviceXLAStrategy|HalfPrecision"
    r"|BitsandbytesPrecision|TransformerEnginePrecision|ThroughputMonitor|is_wrapped)": ("2",),
    # A file of bridges belongs to an old program.
    r"fabric_compat(?!\.bridges)": ("2",),
}
_METHODS = {
    "no_backward_sync": list_series("1.8", "2"),
    **dict.fromkeys(("init_module", "init_tensor", "load_raw", "rank_zero_first", "clip_gradients"), ("2",)),
    "all_reduce": ("2",),
}
_KEYWORDS = {
    ("accelerator", "cuda"): list_series("1.7", "2"),
    ("accelerator", "mps"): list_series("1.7", "2"),
    ("strategy", "ddp_sharded"): list_series("1.5", "1.8"),
    ("strategy", "ddp_sharded_spawn"): list_series("1.5", "1.8"),
}
_PRECISION_OF_2 = r"(?:bf16|16|32|64)-(?:mixed|true)"
# Only a file with one of these words is parsed.
_WORDS = ("ightning", "abric", ".module.module", ".setup", "-mixed", "-true", "use_distributed_sampler", "mark_forward")
_WORDS_OF_HOOKS = ("optimizer_idx", "_epoch_end")
# With any of these, the program's own model may have a `module`, or the program looks before it goes there.
_OWN_MODULE = (
    r"DataParallel\b(?!Strategy|Plugin)|AveragedModel|ModelEma|self\.module\s*(?::[^=\n]*)?=[^=]"
    r"|(?:hasattr|getattr)\([\w.]*\.module,\s*[\"']module|add_module\(\s*[\"']module[\"']"
)


@dataclass(frozen=True)
class Spelling:
    """A piece of source, and the releases in which it worked."""

    text: str
    releases: tuple[str, ...]
    path: Path
    line: int
    selects_release: bool = False
    is_trainers: bool = False

    def __str__(self) -> str:
        return f"`{self.text}` in {format_path(self.path)}:{self.line}"


def find_spellings(sources: Mapping[Path, str]) -> list[Spelling]:
    """Return the telling spellings in the files of one program. A file that does not parse has none."""
    modules, bytes_left = [], MAX_PARSED_BYTES
    for path, code in sources.items():
        if len(code) <= bytes_left and any(word in code for word in (*_WORDS, *_WORDS_OF_HOOKS)):
            bytes_left -= len(code)
            modules.append(_parse(path, code))
    imported = [name for module in modules for name, _ in module.imports]
    uses_lite = any(name.endswith(".LightningLite") for name in imported)
    uses_fabric = not uses_lite and any(FABRIC_CLASS.fullmatch(name) for name in imported)
    found = [spelling for module in modules for spelling in module.find_spellings(uses_fabric)]
    unwrapping = [spelling for module in modules if uses_lite for spelling in module.find_double_unwrapping()]
    if unwrapping and not any(re.search(_OWN_MODULE, code) for code in sources.values()):
        found += sorted(unwrapping, key=lambda spelling: spelling.line)
    if not uses_lite and any(re.match(r"(pytorch_)?lightning\b", name) for name in imported):
        found += [spelling for module in modules for spelling in module.find_trainer_spellings()]
    return found


class _Module:
    """The nodes of one file that matter here."""

    def __init__(self, path: Path, code: str) -> None:
        self.path = path
        self.nodes = list_nodes(code)
        self.guarded = {inner for node in self.nodes if _is_version_guard(node) for inner in ast.walk(node)}
        bound = list(list_bound_imports(self.nodes))
        self.aliases = {alias: name for alias, name, _ in bound}
        self.imports = [(name, node) for _, name, node in bound]
        # `L.Fabric` and `pl.lite.LightningLite` are reached without an import of their own.
        self.imports += [
            (self._resolve(node), node)
            for node in self.nodes
            if isinstance(node, ast.Attribute) and node.attr in ("Fabric", "LightningLite")
        ]
        self.assignments = [node for node in self.nodes if isinstance(node, ast.Assign)]
        self.find_spellings = cache(lambda uses_fabric: list(self._find_spellings(uses_fabric)))

    def _resolve(self, node: ast.AST) -> str:
        return resolve_name(node, self.aliases)

    def _spell(self, text: str, releases: tuple[str, ...], node: ast.AST, selects: bool = False) -> Iterator[Spelling]:
        """An old spelling behind a test of the version says nothing, because the program has another way."""
        if "2" in releases or node not in self.guarded:
            yield Spelling(text, releases, self.path, getattr(node, "lineno", 1), selects)

    def _find_spellings(self, uses_fabric: bool) -> Iterator[Spelling]:
        for name, node in self.imports:
            for pattern, releases in _IMPORTS.items():
                if found := re.match(rf"({pattern})\b", name):
                    yield from self._spell(found[0], releases, node, selects=pattern == _LITE_OF_1_8)
        for node in self.nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                if re.fullmatch(_PRECISION_OF_2, node.value):
                    yield from self._spell(f'"{node.value}"', ("2",), node)
            elif isinstance(node, ast.Call):
                yield from self._find_in_call(node, uses_fabric)

    def _find_in_call(self, call: ast.Call, uses_fabric: bool) -> Iterator[Spelling]:
        owner, _, method = _dotted_name(call.func).rpartition(".")
        literals = {word.arg: word.value.value for word in call.keywords if isinstance(word.value, ast.Constant)}
        keywords = {word.arg for word in call.keywords}
        for (keyword, value), releases in _KEYWORDS.items():
            if literals.get(keyword) == value:
                yield from self._spell(f'{keyword}="{value}"', releases, call)
        if "use_distributed_sampler" in keywords and method in ("setup_dataloaders", "Trainer"):
            yield from self._spell("use_distributed_sampler=", ("2",), call)
        if method == "mark_forward_method":
            yield from self._spell(method, ("2",), call)
        if (method in _METHODS or method in ("save", "load")) and self._is_fabric(owner):
            if method in _METHODS:
                yield from self._spell(method, _METHODS[method], call)
            elif uses_fabric:
                yield from self._find_in_checkpoint_call(call, method)
        if uses_fabric and method == "setup_dataloaders" and "replace_sampler" in keywords:
            yield from self._spell("replace_sampler=", ("1.9",), call, selects=True)
        if uses_fabric and FABRIC_CLASS.fullmatch(self._resolve(call.func)):
            if call.args and not isinstance(call.args[0], ast.Starred):
                yield from self._spell("Fabric(accelerator, ...)", ("1.9",), call, selects=True)
            for keyword in ("accelerator", "strategy", "devices"):
                if literals.get(keyword, "") is None:
                    yield from self._spell(f"Fabric({keyword}=None)", ("1.9",), call, selects=True)

    def find_trainer_spellings(self) -> Iterator[Spelling]:
        for text, releases, node in find_trainer_spellings(self.nodes, self._resolve):
            found = self._spell(text, releases, node, selects="2" not in releases)
            yield from (replace(spelling, is_trainers=True) for spelling in found)

    def _is_fabric(self, name: str) -> bool:
        values = self._find_values(name)
        is_built = any(isinstance(new, ast.Call) and FABRIC_CLASS.fullmatch(self._resolve(new.func)) for new in values)
        return is_built or name.rpartition(".")[2].lstrip("_") == "fabric"

    def _find_values(self, name: str) -> list[ast.expr]:
        return [node.value for node in self.assignments if name and _dotted_name(node.targets[0]) == name]

    def _find_in_checkpoint_call(self, call: ast.Call, method: str) -> Iterator[Spelling]:
        """Fabric 1.9 had `save(content, filepath)` and `load(filepath)`. Fabric 2 takes the path and then a state."""
        keywords = {word.arg for word in call.keywords}
        first = call.args[0] if call.args else call
        values = self._find_values(_dotted_name(first)) or [first]
        # A variable that holds the state to save often holds a loaded checkpoint elsewhere in the file.
        is_state_first = all(map(_is_state, values)) or (
            len(call.args) > 1 and any(map(_is_state, values)) and _ends_with_path(call)
        )
        if keywords & {"content", "filepath"} or (method == "save" and is_state_first):
            text = "save(content, filepath)" if method == "save" else "load(filepath=)"
            yield from self._spell(text, ("1.9",), call, selects=True)
        elif keywords or (len(call.args) > 1 and (method == "load" or not _ends_with_path(call))):
            yield from self._spell(f"{method}(path, state)", ("2",), call)

    def find_double_unwrapping(self) -> Iterator[Spelling]:
        """Find `model.module.module`, where this file assigns `model` the result of `setup`."""
        models = {
            _dotted_name(target.elts[0] if isinstance(target, (ast.Tuple, ast.List)) and target.elts else target)
            for node in self.assignments
            if isinstance(node.value, ast.Call) and _dotted_name(node.value.func).endswith(".setup")
            for target in node.targets
        }
        for node in self.nodes:
            if isinstance(node, ast.Attribute) and node.attr == "module":
                name = _dotted_name(node)
                if name.endswith(".module.module") and name.removesuffix(".module.module") in models:
                    yield from self._spell(".module.module", list_series("1.5", "1.6"), node, selects=True)


@lru_cache(maxsize=256)
def _parse(path: Path, code: str) -> _Module:
    return _Module(path, code)


def _dotted_name(node: ast.AST) -> str:
    """Return `a.b.c` for such an expression, and an empty string for any other."""
    name = resolve_name(node, {})
    return "" if name.startswith(".") else name


def _is_version_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        caught = [handler.type for handler in node.handlers]
        return None in caught or _mentions(
            caught, "^(ImportError|ModuleNotFoundError|AttributeError|TypeError|Exception)$"
        )
    pattern = "(?i)version|hasattr|isinstance|TYPE_CHECKING|find_spec|_available$|_greater_|lightning"
    return isinstance(node, (ast.If, ast.IfExp)) and _mentions([node.test], pattern)


def _mentions(nodes: list[ast.expr | None], pattern: str) -> bool:
    names = (_dotted_name(inner) for node in nodes if node for inner in ast.walk(node))
    return any(re.search(pattern, name) and "cuda" not in name for name in names)


def _is_state(node: ast.AST) -> bool:
    is_built = isinstance(node, ast.Call) and _dotted_name(node.func).rpartition(".")[2] in ("dict", "state_dict")
    return is_built or isinstance(node, (ast.Dict, ast.DictComp))


def _ends_with_path(call: ast.Call) -> bool:
    last = call.args[-1]
    is_text = isinstance(last, (ast.Constant, ast.JoinedStr, ast.BinOp))
    name = _dotted_name(last.func if isinstance(last, ast.Call) else last)
    return is_text or re.search(r"(?i)(?:path|join|\bstr|(?:\b|_)file|filename)$", name) is not None
