"""The way out that ends an error about an unknown name."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def way_out(value: object, choices: Iterable[str]) -> str:
    """Suggest the nearest choice, or list them all when none is near."""
    names = list(choices)
    return did_you_mean(value, names) or f"Choose from {', '.join(names)}."


def did_you_mean(value: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in choices}
    nearest = get_close_matches(str(value).lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else None
