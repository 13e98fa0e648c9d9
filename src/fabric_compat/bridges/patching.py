"""Apply the table's bridges to a module that has just been imported."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from fabric_compat.bridges import table
from fabric_compat.bridges.old_calls import replace_function
from fabric_compat.bridges.removed_names import add_removed_member, extend_getattr
from fabric_compat.bridges.switch import are_bridges_on
from fabric_compat.bridges.table import Bridge, list_bridges_of
from fabric_compat.bridges.versions import never


def apply_to_imported_modules() -> None:
    """Apply the bridges of the modules that are imported already, now and whenever a user registers another."""
    for name in list(sys.modules):
        apply_bridges(name)
    if _apply_new_bridge not in table.listeners:
        table.listeners.append(_apply_new_bridge)


def _apply_new_bridge(bridge: Bridge) -> None:
    apply_bridges(bridge.module)


def apply_bridges(name: str) -> None:
    """Apply the bridges of an imported module. Those that are applied already are left as they are."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType) or not are_bridges_on():
        return
    for bridge in list_bridges_of(name):
        *classes, attribute = bridge.attribute.split(".")
        owner: Any = module
        for cls in classes:
            owner = getattr(owner, cls, None)
        if owner is None or bridge.when is never:  # The installed version has no such class, or needs no bridge.
            continue
        if bridge.kind not in ("name", "module"):
            replace_function(owner, attribute, bridge)
        elif owner is module:
            if bridge.path != name:  # Otherwise this is the bridged module itself.
                extend_getattr(module)
        else:
            add_removed_member(owner, attribute, bridge)
