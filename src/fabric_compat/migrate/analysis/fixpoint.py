"""Compute values that may depend on each other in a circle."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fabric_compat.migrate.analysis.values import NOTHING, Values

K = TypeVar("K")
_MAX_ROUNDS = 4


class Fixpoint:
    """A cache in which a value that is asked for while it is being computed starts out as nothing.

    What is computed from such a guess is provisional. The outermost question is asked again, with the last results as
    the guesses, until they stay the same.
    """

    def __init__(self) -> None:
        self.known: dict[object, Values] = {}
        self._guesses: dict[object, Values] = {}
        self._provisional: dict[object, Values] = {}
        self._guesses_read = 0

    def solve(self, key: K, compute: Callable[[K], Values]) -> Values:
        if key in self.known:
            return self.known[key]
        if key in self._provisional:
            self._guesses_read += 1
            return self._provisional[key]
        if self._provisional:
            return self._compute_once(key, compute)
        try:
            for _ in range(_MAX_ROUNDS):
                self._provisional = {}
                result = self._compute_once(key, compute)
                if self._provisional == self._guesses:
                    break
                self._guesses = self._provisional
            self.known |= self._provisional
            return result
        finally:
            self._guesses, self._provisional = {}, {}

    def _compute_once(self, key: K, compute: Callable[[K], Values]) -> Values:
        before, self._provisional[key] = self._guesses_read, self._guesses.get(key, NOTHING)
        result = self._provisional[key] = compute(key)
        if self._guesses_read == before:
            self.known[key] = self._provisional.pop(key)
        return result
