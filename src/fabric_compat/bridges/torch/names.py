"""The names and modules that torch has removed."""

from __future__ import annotations

from typing import Any

from fabric_compat.bridges.table import bridge_module


@bridge_module("torch._six", use="`math.inf`, `math.nan`, `str` and `collections.abc`")
def six() -> dict[str, Any]:
    import collections.abc
    import math

    return {"inf": math.inf, "nan": math.nan, "string_classes": (str, bytes), "container_abcs": collections.abc}
