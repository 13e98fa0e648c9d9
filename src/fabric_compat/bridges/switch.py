"""Whether the selected release has bridges."""

from __future__ import annotations

import os
from functools import cache

from fabric_compat.config.releases import choose_release
from fabric_compat.config.settings import RELEASE_VARIABLE


def are_bridges_on() -> bool:
    """Return whether the selected release has bridges. A later `install` may select another, so each use asks."""
    return _has_bridges(os.environ.get(RELEASE_VARIABLE))


@cache
def _has_bridges(release: str | None) -> bool:
    return choose_release(release or None).release.has_bridges
