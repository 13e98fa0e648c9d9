"""Find which of the project's files an import means."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from fabric_compat.utils.package_names import PROVIDED_PACKAGES
from fabric_compat.utils.syntax import list_imports

_NEVER_OWN = frozenset({"torch", "numpy", *PROVIDED_PACKAGES})


class Modules:
    """A module is known by its path without the suffix, which for a package is its folder."""

    def __init__(self, documents: Mapping[Path, Path]) -> None:
        """`documents` maps each path by which a module can be reached, perhaps through a link, to its real path."""
        self._files = {
            str(path.parent if path.stem == "__init__" else path.with_suffix("")): str(real)
            for path, real in documents.items()
            if path.suffix.lower() == ".py"
        }
        self._found: dict[tuple[str, str], str | None] = {}

    @cached_property
    def _by_last_name(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = defaultdict(set)
        for location in self._files:
            while (name := os.path.basename(location)) and location not in found[name]:
                found[name].add(location)
                location = os.path.dirname(location)
        return found

    def has(self, module: str) -> bool:
        return module in self._by_last_name.get(os.path.basename(module), ())

    def file_of(self, module: str) -> str | None:
        return self._files.get(module)

    def is_package(self, folder: str) -> bool:
        return self._files.get(folder, "").endswith("__init__.py")

    def find(self, importer: Path, dotted: str) -> str | None:
        """Return the module that `importer` means by a dotted name, or `None` if it is not the project's."""
        key = os.path.dirname(importer), dotted
        if key not in self._found:
            self._found[key] = self._search(importer, dotted)
        return self._found[key]

    def _search(self, importer: Path, dotted: str) -> str | None:
        """Programs extend `sys.path` freely, so of the modules that end in these names, the nearest is taken."""
        names = [part for part in dotted.split(".") if part]
        if level := len(dotted) - len(dotted.lstrip(".")):
            return str(importer.parents[min(level, len(importer.parents)) - 1].joinpath(*names))
        if not names or names[0] in _NEVER_OWN:
            return None
        tail, here = os.sep + os.path.join(*names), str(importer.parent)
        candidates = self._by_last_name.get(names[-1], ())
        if here + tail in candidates:
            return here + tail
        roots = [candidate.removesuffix(tail) for candidate in candidates if candidate.endswith(tail)]
        # The inside of a package is on the path only for a script that lies in it, or in a folder below it.
        roots = [root for root in roots if not self.is_package(root) or self._is_run_from(root, here)]

        def measure_nearness(root: str) -> tuple[int, int, str]:
            return os.path.commonpath([root or os.sep, importer]).count(os.sep), -len(root), root

        return max(roots, key=measure_nearness) + tail if roots else None

    def _is_run_from(self, package: str, folder: str) -> bool:
        """Return whether a package is the root of a checkout that holds `folder`, despite its `__init__.py`."""
        return folder.startswith(package + os.sep) and os.path.exists(os.path.join(package, ".git"))

    def list_imported(self, importer: Path, code: str) -> Iterator[Path]:
        for dotted in list_imports(code):
            if file := self._files.get(self.find(importer, dotted) or ""):
                yield Path(file)
