"""What `fabric-compat explain FC101` prints."""

from __future__ import annotations

from fabric_compat.diagnostics.notes import MESSAGES


def explain_code(code: str) -> str:
    """Return the entry of a warning code."""
    if (name := code.strip().upper()) not in MESSAGES:
        raise ValueError(f"{code!r} is not a code. A code starts each warning and finding, as in FC101.")
    return f"{name} {MESSAGES[name].format(old='OLD', new='NEW')}"
