"""Which helpers migrated code uses."""

from __future__ import annotations

from dataclasses import dataclass

# The module that helpers are imported from, until the place of the real one is known.
PLACEHOLDER = "_lightning_helpers_"
MODULE_NAME = "lightning_helpers"
# These comments enclose the helpers in a file that has its own.
FIRST_LINE = "# Helpers that keep the behaviour of Lightning"
LAST_LINE = "# End of the helpers."


@dataclass(frozen=True)
class HelperNeeds:
    """`names` has definitions of the templates, and `"module:name"` for a copy of a bridge's code.

    `features` are the names that the templates read from `uses`.
    """

    names: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()

    def __or__(self, other: HelperNeeds) -> HelperNeeds:
        return HelperNeeds(self.names | other.names, self.features | other.features)
