"""Bring back names and signatures that the libraries around Lightning have removed, for programs under `run`."""

from fabric_compat.bridges.table import bridge_call, bridge_name

__all__ = ["bridge_call", "bridge_name"]
