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
    text = str(value).lower()
    # Swapped letters and "fp16" are nearer to "dp" and "bf16" than to what was meant.
    meant = [name for name in by_lower_case if sorted(name) == sorted(text) or text in (f"fp{name}", f"float{name}")]
    nearest = get_close_matches(text, meant, n=1, cutoff=0) or get_close_matches(text, by_lower_case, n=1)
    return f"Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else None
