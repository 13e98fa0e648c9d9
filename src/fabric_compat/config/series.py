"""The series of Lightning that a program can be written for."""

from __future__ import annotations

SERIES = ("1.0", "1.1", "1.2", "1.3", "1.4", "1.5", "1.6", "1.7", "1.8", "1.9", "2")
# The version of each series on which its behaviour was recorded.
RECORDED_VERSIONS = dict(
    zip(
        SERIES,
        ("1.0.8", "1.1.4", "1.2.9", "1.3.5", "1.4.2", "1.5.10", "1.6.5", "1.7.7", "1.8.6", "1.9.5"),
        strict=False,
    )
)


def list_series(first: str, last: str) -> tuple[str, ...]:
    """Return the series from `first` to `last`, both included."""
    return SERIES[SERIES.index(first) : SERIES.index(last) + 1]
