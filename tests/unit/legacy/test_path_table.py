"""The table of old import paths."""

from fabric_compat.legacy.paths import EVERYTHING_ELSE, old_modules
from fabric_compat.legacy.removed import REMOVED


def test_no_name_is_both_provided_and_refused():
    names = {
        f"{module}.{name}" for module, targets in old_modules().items() for name in targets if name != EVERYTHING_ELSE
    }
    assert not (names | set(old_modules())) & set(REMOVED)
