"""The way out that ends an error about an unknown name."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def way_out(value: object, choices: Iterable[str]) -> str:
    """Suggest the nearest choice, or list them all when none is near."""
    names = list(choices)
    nearest = get_close_matches(str(value).lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(names)}."
