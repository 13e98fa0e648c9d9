"""Read the files that were asked for, and the rest of their project."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fabric_compat.migrate.project.config import Selection
from fabric_compat.migrate.project.document import Document, read_file
from fabric_compat.migrate.project.files import Listing, find_project_root, is_source, search_folder
from fabric_compat.migrate.project.modules import Modules
from fabric_compat.utils.syntax import list_imports

T = TypeVar("T")


class Project:
    """The modules under some paths and around them, and the imports between them.

    Base classes and callers may be anywhere in a project, so all of it is read. Only `asked` files are reported on.
    """

    def __init__(self, paths: Sequence[Path], selection: Selection) -> None:
        self.selection = selection
        self.documents: dict[Path, Document] = {}
        self.asked: set[Path] = set()
        # Why a file could not be read, and why something was passed over.
        self.unreadable: dict[Path, str] = {}
        self.skipped: dict[Path, str] = {}
        self._real_paths: dict[Path, Path] = {}
        folders = {path: path if path.is_dir() else path.parent for path in paths}
        roots = {folder: find_project_root(folder) for folder in set(folders.values())}
        self._own_folders = {root or folder for folder, root in roots.items()}
        given, around = Listing(), Listing()
        for path in paths:
            if path.is_dir():
                search_folder(path, given)
            elif not path.name.startswith("._"):
                given.files.append(path)
        for root in {root for root in roots.values() if root and root not in folders}:
            search_folder(root, around)
        for folder in {folder for path, folder in folders.items() if folder != path and roots[folder] is None}:
            around.files += [path for path in sorted(folder.iterdir()) if is_source(path.name) and os.path.isfile(path)]
        self._read(given.files, is_asked=True)
        self._read(around.files, is_asked=False)
        self._follow_links(given, is_asked=True)
        self._follow_links(around, is_asked=False)
        self.skipped |= {path: why for path, why in given.problems.items() if not selection.excludes(path)}

    def _read(self, paths: Iterable[Path], *, is_asked: bool, are_linked: bool = False) -> None:
        seen = set(self._real_paths.values())
        for path in paths:
            real = path.resolve() if are_linked or (path.is_symlink() and is_source(path.resolve().name)) else path
            self._real_paths[path] = self._real_paths[real] = real
            if is_asked and not self.selection.excludes(path):
                self.asked.add(real)
            if real not in seen:
                seen.add(real)
                try:
                    self.documents |= {document.path: document for document in read_file(real).documents}
                except (OSError, ValueError) as error:
                    self.unreadable[real] = getattr(error, "strerror", None) or str(error)

    def _follow_links(self, listing: Listing, *, is_asked: bool) -> None:
        """Read each linked folder that the project imports from. Say so of another, if it leads out of the project."""
        texts = (document.text for document in self.documents.values()) if listing.linked_folders else ()
        imported = {part for text in texts for name in list_imports(text) for part in name.split(".")}
        for link in listing.linked_folders:
            if link.name in imported:
                search_folder(link, inside := Listing())
                self._read(inside.files, is_asked=is_asked, are_linked=True)
            elif is_asked and self.is_outside(link) and not self.selection.excludes(link):
                self.skipped[link] = "it is a link to a folder outside the project. Pass that folder to have it read"

    def is_outside(self, path: Path) -> bool:
        """Return whether a link has led to this path from the project."""
        return self._own_folders.isdisjoint((real := path.resolve(), *real.parents))

    def is_asked(self, path: Path) -> bool:
        return (self.documents[path].file.path if path in self.documents else path) in self.asked

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._real_paths | {path: path for path in self.documents})

    @cached_property
    def imports(self) -> Mapping[Path, set[Path]]:
        """The modules that each module imports. They may be unreadable."""
        found = {path: set(self.modules.list_imported(path, item.text)) for path, item in self.documents.items()}
        return defaultdict(set, found)

    @cached_property
    def importers(self) -> Mapping[Path, set[Path]]:
        found = defaultdict(set)
        for importer, imported in self.imports.items():
            for path in imported:
                found[path].add(importer)
        return found

    def list_linked(self, paths: Iterable[Path]) -> set[Path]:
        """Return the files, all that they import and all that import them, directly or not."""
        start = set(paths)
        return find_reachable(start, self.importers.__getitem__) | find_reachable(start, self.imports.__getitem__)


def find_reachable(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> set[T]:
    pending = list(seen := set(start))
    while pending:
        new = set(step(pending.pop())) - seen
        seen |= new
        pending += new
    return seen
