"""Errors for which 1.8 and 1.9 raised another type. `Lite` raises them as both types, so either handler works."""

from __future__ import annotations

from typing import Literal, TypeVar

E = TypeVar("E", bound=Exception)
OldType = Literal["MisconfigurationException", "NotImplementedError"]


def mark_old_type(error: E, name: OldType) -> E:
    vars(error)["_old_type"] = name
    return error


def get_old_type(error: Exception) -> OldType | None:
    return vars(error).get("_old_type")
