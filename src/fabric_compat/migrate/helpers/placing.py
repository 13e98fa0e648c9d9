"""Choose the folder of the helpers' module, so that every file which needs it can import it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from fabric_compat.migrate.project.reading import Project
from fabric_compat.utils.syntax import MAIN_GUARD, list_imports

_PACKAGING_FILES = ("setup.py", "setup.cfg", "pyproject.toml")


def place_modules(users: Collection[Path], project: Project) -> dict[Path, dict[Path, str]]:
    """Return the folders that get a module, each with its users and what they write before the module's name.

    Most projects get one. Scripts in different folders that share no package cannot import from one place.
    """
    layout = _Layout(project)
    options = {user: dict(reversed(list(layout.list_importable_folders(user)))) for user in users}
    placed = {}
    while options:
        counts: dict[Path, int] = {}
        for folder in (folder for folders in options.values() for folder in folders):
            counts[folder] = counts.get(folder, 0) + 1
        best = max(sorted(counts), key=lambda folder: (counts[folder], -len(folder.parts)))
        placed[best] = {user: options.pop(user)[best] for user in list(options) if best in options[user]}
    return placed


class _Layout:
    """What the project's own imports show about the folders on `sys.path`."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def list_importable_folders(self, path: Path) -> Iterator[tuple[Path, str]]:
        """Yield each folder from which the file can import, with the prefix that it needs. The best come first."""
        text = self.project.documents[path].text
        is_relative = any(name.startswith(".") for name in list_imports(text))
        holders = [top for top in self._top_level if top == path.with_suffix("") or top in path.parents]
        is_script = not (self.project.importers[path] or is_relative) and (not holders or MAIN_GUARD.search(text))
        for top in dict.fromkeys([*self._list_top_level(path), *([] if is_script else holders)]):
            if os.path.isdir(top) and not self.project.is_outside(top):
                yield top, f"{top.name}."
            is_installed = any(os.path.exists(folder / name) for folder in top.parents[:2] for name in _PACKAGING_FILES)
            if not (os.path.isdir(top) and is_installed):
                yield top.parent, ""
        # A file outside any package can import from the packages beside it.
        loose = [path.parent] * bool(is_script) + [
            top.parent for top in holders if not self.project.modules.is_package(str(top))
        ]
        yield from (
            (top, f"{top.name}.")
            for top in self._top_level
            if top.parent in loose and self.project.modules.is_package(str(top))
        )
        if is_script or not (holders or is_relative or self.project.modules.is_package(str(path.parent))):
            yield path.parent, ""
        else:
            for level, folder in enumerate(path.parents, 1):
                is_package = self.project.modules.is_package(str(folder)) and not os.path.exists(folder / ".git")
                if not (is_package or level == 1):
                    break
                yield folder, "." * level if is_relative or is_package or path.parent in holders else ""

    @cached_property
    def _top_level(self) -> list[Path]:
        return sorted({top for path in self.project.documents for top in self._list_top_level(path)})

    def _list_top_level(self, importer: Path) -> Iterator[Path]:
        """Yield the project's top-level packages and modules that a file imports by their absolute names."""
        modules = self.project.modules
        for dotted in list_imports(self.project.documents[importer].text):
            found = None if dotted.startswith(".") else modules.find(importer, dotted)
            if found and modules.file_of(found):
                yield Path(*Path(found).parts[: len(Path(found).parts) - dotted.count(".")])
