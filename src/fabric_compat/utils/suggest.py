"""Suggest the intended name, for the end of an error about an unknown one."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def suggest_choice(value: object, choices: Iterable[str]) -> str:
    """Suggest the nearest choice, or list them all when none is near."""
    names = list(choices)
    return suggest_nearest(value, names) or f"Choose from {', '.join(names)}."


def suggest_nearest(value: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in choices}
    text = str(value).lower()
    # By letters alone, "fp16" is nearest to "bf16" and "dpp" to "dp". Both would change the numbers.
    nearest = [name for name in by_lower_case if text in (f"fp{name}", f"float{name}")]
    nearest = nearest or sorted(
        get_close_matches(text, by_lower_case), key=lambda name: not _differs_in_one_letter(text, name)
    )
    return f"Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else None


def _differs_in_one_letter(text: str, name: str) -> bool:
    return len(text) == len(name) and sum(a != b for a, b in zip(text, name, strict=True)) == 1
