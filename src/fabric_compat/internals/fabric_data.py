"""Private functions with which Fabric rebuilds a `DataLoader`."""

from __future__ import annotations

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("lightning", needed_for="`Lite.setup_dataloaders`"):
    from lightning.fabric.utilities.data import _replace_dunder_methods, _update_dataloader

__all__ = ["_replace_dunder_methods", "_update_dataloader"]
