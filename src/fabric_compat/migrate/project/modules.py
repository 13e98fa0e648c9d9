"""Which of the project's files an import means, and which files belong together as one program."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

_NEVER_OWN = frozenset({"torch", "numpy", "lightning", "lightning_fabric", "lightning_lite", "pytorch_lightning"})
# Text and not syntax, so that it costs little. A false match only makes us read one more file.
_IMPORT = re.compile(r"\b(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^()]*\)|(?:[^\\\r\n]|\\\r?\n)*)")


class Modules:
    """A module is known by its path without the suffix, which for a package is its folder."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {
            str(path.parent if path.stem == "__init__" else path.with_suffix("")): str(path)
            for path in paths
            if path.suffix.lower() == ".py"
        }

    @cached_property
    def _by_last_name(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for module in self._files:
            for location in (Path(module), *Path(module).parents):
                found[location.name].add(str(location))
        return found

    def has(self, module: str) -> bool:
        return module in self._by_last_name.get(os.path.basename(module), ())

    def file_of(self, module: str) -> str | None:
        return self._files.get(module)

    def find(self, importer: Path, dotted: str) -> str | None:
        """Programs extend `sys.path` freely, so of the modules that end in these names, the nearest is taken."""
        names = [part for part in dotted.split(".") if part]
        if level := len(dotted) - len(dotted.lstrip(".")):
            return str(importer.parents[min(level, len(importer.parents)) - 1].joinpath(*names))
        if not names or names[0] in _NEVER_OWN:
            return None
        tail = os.sep + os.path.join(*names)
        roots = [
            candidate.removesuffix(tail)
            for candidate in self._by_last_name.get(names[-1], ())
            if candidate.endswith(tail)
        ]
        # The inside of a package is on the path only for a script that lies in it.
        roots = [
            root
            for root in roots
            if root == str(importer.parent) or not self._files.get(root, "").endswith("__init__.py")
        ]

        def nearness(root: str) -> tuple[int, int, str]:
            return len(Path(os.path.commonpath([root or os.sep, importer])).parts), -len(root), root

        return max(roots, key=nearness) + tail if roots else None

    def imported_by(self, importer: Path, code: str) -> Iterator[Path]:
        for module, listed in _IMPORT.findall(code):
            names = [words[0] for item in re.sub(r"#.*|[()\\]", " ", listed).split(",") if (words := item.split())]
            prefix = module if not module or module.endswith(".") else f"{module}."
            for dotted in (module, *(prefix + name for name in names)):
                if file := self._files.get(self.find(importer, dotted) or ""):
                    yield Path(file)


def programs(seeds: Iterable[Path], imports: Mapping[Path, set[Path]]) -> list[set[Path]]:
    """Each seed, the files that import it and the files that any of those import. Sets that overlap are joined."""
    importers = defaultdict(set)
    for importer, imported in imports.items():
        for imported_path in imported:
            importers[imported_path].add(importer)
    found: list[set[Path]] = []
    for seed in seeds:
        files = _reachable(_reachable({seed}, importers.__getitem__), imports.__getitem__)
        found = [group for group in found if group.isdisjoint(files)] + [
            files.union(*(group for group in found if group & files))
        ]
    return found


def linked_to(path: Path, imports: Mapping[Path, set[Path]]) -> set[Path]:
    """The file, all that it imports and all that import it, directly or not."""
    importers = _reachable({path}, lambda path: {other for other, its in imports.items() if path in its})
    return importers | _reachable({path}, lambda path: imports.get(path, set()))


def _reachable(start: set[Path], step: Callable[[Path], set[Path]]) -> set[Path]:
    seen, pending = set(start), list(start)
    while pending:
        new = step(pending.pop()) - seen
        seen |= new
        pending += new
    return seen
