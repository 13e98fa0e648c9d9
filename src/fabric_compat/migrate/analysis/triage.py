"""Decide from a file's text and the standard `ast` whether it can have findings. LibCST reads only those that can."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from fabric_compat.bridges.table import Bridge, count_bridges, list_bridges
from fabric_compat.utils.syntax import list_bound_imports, list_imports, list_nodes, resolve_name

# The first words of a module of helpers that a migration has written.
HELPERS_HEADER = '"""What keeps the behaviour of Lightning'
_LIGHTNING = re.compile(r"(?:pytorch_)?lightning(?:_\w+)?\b|fabric_compat\b|[\w.]*\blightning_helpers")
_LITE = re.compile(r"\bLightningLite\b|\b_LiteModule\b|\.lite\b|\blightning_lite\b|\bfabric_compat\b")
# What a file that does not import Lightning can do with a Lite object or its files, or with a Trainer and its module.
_MAY_HOLD_LITE = re.compile(
    r"(?i:lite|fabric)\w{0,40}\.(?:save|load)\(|\.setup_dataloaders\(|[\"'](?:_forward|_original)?_module\."
)
_MAY_HOLD_TRAINER = re.compile(
    r"trainer|global_step|zero_grad|load_from_checkpoint|optimizer_idx|_step(?:_end)?\(|_epoch_end\(|def on_"
)
_CONSTRUCTORS = (".__init__", ".__new__")


def names_lightning(text: str) -> bool:
    if "TODO(FC" in text:
        return True
    is_named = ("lightning" in text or "fabric_compat" in text) and not text.startswith(HELPERS_HEADER)
    return is_named and any(map(_LIGHTNING.match, list_imports(text)))


def names_lite(text: str) -> bool:
    return _LITE.search(text) is not None


def may_hold_lite(text: str) -> bool:
    """Return whether a file looks as if it gets a Lite object or reads its files, though no import links it to one."""
    is_saving = ".is_global_zero" in text and (".save(" in text or ".load(" in text)
    return is_saving or _MAY_HOLD_LITE.search(text) is not None


def may_hold_trainer(text: str) -> bool:
    return _MAY_HOLD_TRAINER.search(text) is not None


def get_spelled_path(bridge: Bridge) -> str:
    """Return the path that a program writes, which for a constructor is that of its class."""
    return bridge.path.rpartition(".")[0] if bridge.path.endswith(_CONSTRUCTORS) else bridge.path


def index_bridges() -> Mapping[str, list[Bridge]]:
    """Return the bridges that `check` reports, by the last name of their function, class or module."""
    return _index_bridges(count_bridges())


@lru_cache(maxsize=1)
def _index_bridges(count: int) -> Mapping[str, list[Bridge]]:
    """`count` makes the cached index stale when a bridge is added."""
    index = defaultdict(list)
    for bridge in list_bridges():
        if bridge.checked:
            index[get_spelled_path(bridge).rpartition(".")[2]].append(bridge)
    return dict(index)


def may_use_bridges(code: str) -> bool:
    """Return whether the code may use a bridged name or `torch.load`. Code that does not parse cannot run."""
    nodes = list_nodes(code)
    imported = {alias: path for alias, path, _ in list_bound_imports(nodes)}
    index = index_bridges()
    for path in imported.values():
        if any(_is_removed(bridge, path) for part in path.split(".") for bridge in index.get(part, ())):
            return True
    return any(_may_be_bridged(node, imported, index) for node in nodes)


def _is_removed(bridge: Bridge, path: str) -> bool:
    return bridge.kind in ("name", "module") and f"{path}.".startswith(f"{bridge.path}.")


def _may_be_bridged(node: ast.AST, imported: Mapping[str, str], index: Mapping[str, list[Bridge]]) -> bool:
    if isinstance(node, ast.Attribute):
        bridges = [bridge for bridge in index.get(node.attr, ()) if bridge.kind in ("name", "module")]
        return any("." in bridge.attribute or bridge.path == resolve_name(node, imported) for bridge in bridges)
    if isinstance(node, ast.ClassDef):  # Its constructor may call a bridged one.
        return any(resolve_name(base, imported).rpartition(".")[2] in index for base in node.bases)
    if not isinstance(node, ast.Call):
        return False
    path = resolve_name(node.func, imported).removesuffix(".__init__")
    return path == "torch.load" or any(
        bridge.kind not in ("name", "module")
        and ("." in bridge.attribute or bridge.module.partition(".")[0] == path.partition(".")[0])
        and _may_be_old_call(bridge, node)
        for bridge in index.get(path.rpartition(".")[2], ())
    )


def _may_be_old_call(bridge: Bridge, call: ast.Call) -> bool:
    """Rule out a short call without the keyword that the bridge is about, such as that of most `DataLoader`s."""
    if not isinstance(bridge.rewrite, Mapping) or len(call.args) > 2:
        return True
    return any(keyword.arg in bridge.rewrite for keyword in call.keywords)
