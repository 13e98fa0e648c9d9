"""Work out what a migration would change in each file under the given paths. Nothing here writes."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.config.releases import ReleaseChoice
from fabric_compat.migrate.analysis.triage import may_use_bridges
from fabric_compat.migrate.programs import FileGroup, choose_release_of, find_nearest_program, find_programs
from fabric_compat.migrate.project.config import Selection
from fabric_compat.migrate.project.reading import Project
from fabric_compat.migrate.report import Line
from fabric_compat.migrate.results import ProgramResult, Request, Target

# Less code than this is read sooner than another process is of any use.
_CHARACTERS_PER_PROCESS = 100_000
_analyse: list[Callable[[FileGroup], ProgramResult | None]] = []


@dataclass
class MigrationPlan:
    project: Project
    results: list[ProgramResult]
    # Why a file could not be read or rewritten.
    errors: dict[Path, str]

    @property
    def lines(self) -> list[Line]:
        return sorted(line for result in self.results for outcome in result.outcomes for line in outcome.lines)

    @property
    def choices(self) -> list[ReleaseChoice]:
        return list(dict.fromkeys(result.choice for result in self.results if result.group.seeds))


def plan(
    paths: Sequence[Path], target: Target, selection: Selection, *, rewrites: bool = False, jobs: int | None = None
) -> MigrationPlan:
    """Analyse the programs under the paths, in at most `jobs` processes. The default is one for each core."""
    project = Project(paths, selection)
    groups = find_programs(project)
    if not all(group.seeds for group in groups) and not any(_is_old(group, project) for group in groups):
        groups = [group for group in groups if group.seeds]  # Only an old project is searched for its bridges.
    results = _analyse_all(groups, project, target, rewrites, jobs) if groups else []
    errors = {path: reason for path, reason in project.unreadable.items() if path in project.asked}
    for result in results:
        for path, reason in result.errors.items():
            errors[project.documents[path].file.path if path in project.documents else path] = reason
    return MigrationPlan(project, results, errors)


def _is_old(group: FileGroup, project: Project) -> bool:
    return group.uses_lite or choose_release_of(group, project).release.has_old_trainer


def _analyse_all(
    groups: list[FileGroup], project: Project, target: Target, rewrites: bool, jobs: int | None
) -> list[ProgramResult]:
    from fabric_compat.migrate.outcome import run_rules  # LibCST takes a while to import.

    alone = _find_lone_script(groups, project)

    def analyse(group: FileGroup) -> ProgramResult | None:
        if not (group.seeds or (target == "fabric" and may_use_bridges(project.documents[group.paths[0]].code))):
            return None
        neighbour = None if group.seeds else find_nearest_program(group.paths[0], groups)
        return run_rules(group, project, Request(target, rewrites, group is alone, neighbour))

    sizes = {
        group: sum(len(project.documents[path].text) for path in group.paths if path in project.documents)
        for group in groups
    }
    count = min(
        jobs or _count_cores(), len(groups), (sum(sizes.values()) - max(sizes.values())) // _CHARACTERS_PER_PROCESS + 1
    )
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)  # Trees have many small objects, and tracing them takes a third of the time.
    try:
        if count > 1 and sys.platform == "linux" and threading.active_count() == 1:
            results = _map_in_processes(analyse, sorted(groups, key=lambda group: -sizes[group]), count)
        else:
            results = list(map(analyse, groups))
    finally:
        gc.set_threshold(*thresholds)
    return sorted(filter(None, results), key=lambda result: result.group.paths)


def _find_lone_script(groups: list[FileGroup], project: Project) -> FileGroup | None:
    """Return the only program, if it is one file that has nothing to do with any other."""
    programs = [group for group in groups if any(path.suffix.lower() != ".ipynb" for path in group.seeds)]
    return programs[0] if len(programs) == 1 and len(project.list_linked(programs[0].paths)) == 1 else None


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def _map_in_processes(
    analyse: Callable[[FileGroup], ProgramResult | None], groups: list[FileGroup], count: int
) -> list[ProgramResult | None]:
    """Forked processes inherit the files that were read and the rules that were imported."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    _analyse.append(analyse)
    try:
        with ProcessPoolExecutor(count, get_context("fork")) as pool:
            shares = [groups[start :: count * 8] for start in range(count * 8)]
            return [result for share in pool.map(_analyse_share, shares) for result in share]
    finally:
        _analyse.pop()


def _analyse_share(groups: list[FileGroup]) -> list[ProgramResult | None]:
    return list(map(_analyse[-1], groups))
