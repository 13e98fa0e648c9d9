"""Private names of DeepSpeed, and of Fabric's strategy for it."""

from __future__ import annotations

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("lightning", needed_for="DeepSpeed"):
    from lightning.fabric.strategies.deepspeed import _validate_device_index_selection

__all__ = ["_validate_device_index_selection"]
