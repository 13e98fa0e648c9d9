"""Divide a project into programs: the sets of files that are analysed together and migrated together."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fabric_compat.config.releases import ReleaseChoice
from fabric_compat.migrate.analysis import triage
from fabric_compat.migrate.project.reading import Project, find_reachable

T = TypeVar("T")
_BUILDS_TRAINER = re.compile(r"Trainer(\.from_argparse_args)?\(|LightningCLI|trainer\.fit\(")
_FABRIC = re.compile(r"\bFabric\b")


@dataclass(frozen=True)
class FileGroup:
    """The files of one program. `seeds` import Lightning, and a group without any is there for its bridges."""

    paths: tuple[Path, ...]
    seeds: tuple[Path, ...] = ()
    uses_lite: bool = False


def find_programs(project: Project) -> list[FileGroup]:
    """Return the groups that hold a file which was asked for. A project that never imports Lightning has none."""
    texts = {path: document.text for path, document in project.documents.items()}
    seeds = {path for path, text in texts.items() if triage.names_lightning(text)}
    if not seeds:
        return []
    own = {path for path, text in texts.items() if not text.startswith(triage.HELPERS_HEADER)}
    lite_seeds = {path for path in seeds if _uses_lite(path, project)}
    upward = find_reachable(seeds, project.importers.__getitem__)
    linked = find_reachable(upward, project.imports.__getitem__) & (own | project.unreadable.keys())
    links = [(path, other) for path in linked for other in project.imports[path] if other in linked]
    if lite_seeds:
        strays = [path for path in own - linked if triage.may_hold_lite(texts[path])]
        links += [(path, _find_nearest(path, lite_seeds)) for path in strays]
        linked |= set(strays)
    # A configuration may be all that leads from the script with the Trainer to its models.
    scripts = {path for path in seeds - lite_seeds if _BUILDS_TRAINER.search(texts[path])}
    for paths in join_linked(linked, links) if scripts else ():
        if scripts.isdisjoint(paths) and lite_seeds.isdisjoint(paths) and (models := sorted(seeds & paths)):
            links = [*links, (models[0], _find_nearest(models[0], scripts))]
    groups = []
    for paths in join_linked(linked, links):
        uses_lite = not lite_seeds.isdisjoint(paths)
        # A Lite object or its model may be handed to any function. The rules for a Trainer look for certain words.
        needed = [
            path
            for path in paths
            if uses_lite or path in upward or path.stem == "__init__" or triage.may_hold_trainer(texts.get(path, ""))
        ]
        own -= set(needed)
        groups.append(FileGroup(tuple(sorted(needed)), tuple(sorted(seeds & paths)), uses_lite))
    groups += [FileGroup((path,)) for path in own]
    return sorted((group for group in groups if any(map(project.is_asked, group.paths))), key=lambda group: group.paths)


def choose_release_of(group: FileGroup, project: Project) -> ReleaseChoice:
    paths = [path for path in (*group.seeds, *group.paths) if path in project.documents]
    first = next(filter(project.is_asked, paths), paths[0])
    codes = {path: project.documents[path].code for path in sorted(paths)} if group.seeds else {}
    return project.selection.release_for(first, codes)


def find_nearest_program(path: Path, groups: Iterable[FileGroup]) -> FileGroup | None:
    by_seed = {group.seeds[0]: group for group in groups if group.seeds}
    return by_seed[_find_nearest(path, by_seed)] if by_seed else None


def _uses_lite(path: Path, project: Project) -> bool:
    text = project.documents[path].text
    if triage.names_lite(text):
        return True
    return _FABRIC.search(text) is not None and project.selection.release_for(path, {path: text}).release.has_old_fabric


def _find_nearest(path: Path, others: Collection[Path]) -> Path:
    return max(sorted(others), key=lambda other: len(os.path.commonpath([path, other])))


def join_linked(items: Iterable[T], links: Iterable[tuple[T, T]]) -> Iterator[set[T]]:
    """Yield the sets of items that the links connect, directly or not."""
    neighbours: dict[T, set[T]] = defaultdict(set)
    for first, second in links:
        neighbours[first].add(second)
        neighbours[second].add(first)
    seen: set[T] = set()
    for item in items:
        if item not in seen:
            seen |= (group := find_reachable([item], neighbours.__getitem__))
            yield group
