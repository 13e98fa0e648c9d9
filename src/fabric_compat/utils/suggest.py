"""The way out that ends an error about an unknown name."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def suggest_choice(value: object, choices: Iterable[str]) -> str:
    """Suggest the nearest choice, or list them all when none is near."""
    names = list(choices)
    return did_you_mean(value, names) or f"Choose from {', '.join(names)}."


def did_you_mean(value: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in choices}
    text = str(value).lower()
    # By letters alone, "fp16" is nearest to "bf16" and "dpp" to "dp". Both would change the numbers.
    nearest = [name for name in by_lower_case if text in (f"fp{name}", f"float{name}")]
    nearest = nearest or sorted(get_close_matches(text, by_lower_case), key=lambda name: not _is_one_slip(text, name))
    return f"Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else None


def _is_one_slip(text: str, name: str) -> bool:
    return len(text) == len(name) and sum(a != b for a, b in zip(text, name, strict=True)) == 1
