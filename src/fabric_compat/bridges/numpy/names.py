"""The names that NumPy has removed."""

from fabric_compat.bridges.table import bridge_alias

for _name in ("float", "int", "complex", "object", "str"):
    bridge_alias(f"numpy:{_name}", f"builtins:{_name}")
