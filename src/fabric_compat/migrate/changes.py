"""Turn a plan into the new bytes of each file, in sets that are written all together or not at all."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path

from fabric_compat.config.releases import Release
from fabric_compat.migrate.helpers.needs import MODULE_NAME, PLACEHOLDER
from fabric_compat.migrate.helpers.placing import place_modules
from fabric_compat.migrate.lines import renumber_lines
from fabric_compat.migrate.plan import MigrationPlan
from fabric_compat.migrate.programs import join_linked
from fabric_compat.migrate.project.document import TextFile
from fabric_compat.migrate.project.reading import Project
from fabric_compat.migrate.report import Line
from fabric_compat.migrate.results import Outcome
from fabric_compat.migrate.writing import Change


@dataclass
class ChangeSet:
    """The changes to linked files, in the order in which to make them, and the findings that they leave."""

    changes: list[Change] = field(default_factory=list)
    # The helpers' modules that the changed files import. Other sets may need them too.
    helpers: list[Change] = field(default_factory=list)
    # With their lines before the changes, and after them.
    left_before: list[Line] = field(default_factory=list)
    left_after: list[Line] = field(default_factory=list)


def build_change_sets(plan: MigrationPlan) -> tuple[list[ChangeSet], list[Path]]:
    """Return what can be written, and the files that stay as they are because a linked one has an error.

    Reasons why a file cannot be written are added to the plan's errors.
    """
    project = plan.project
    by_file: dict[Path, list[Outcome]] = defaultdict(list)
    for outcome in (outcome for result in plan.results for outcome in result.outcomes):
        by_file[project.documents[outcome.path].file.path].append(outcome)
    changing = {path for path, outcomes in by_file.items() if any(outcome.code is not None for outcome in outcomes)}
    for path in changing:
        if project.is_outside(path):
            plan.errors[path] = "a link leads to it from the project. Pass its own path too, to have it changed"
    linked = list(_group_linked_files(plan, by_file))
    blocked = {path for files in linked if not files.isdisjoint(plan.errors) for path in files}
    ready = {outcome.path for path in changing - blocked for outcome in by_file[path]}
    modules = _plan_helper_modules(plan, ready)
    seeds = {seed for result in plan.results for seed in result.group.seeds}
    sets = []
    for files in linked:
        sets.append(found := ChangeSet())
        # If the process is killed, a program that still imports Lite can be migrated again.
        for path in sorted(files & by_file.keys(), key=lambda file: (file in seeds, file)):
            left = {item.path: [line for line in item.lines if line.is_left] for item in by_file[path]}
            found.left_before += itertools.chain(*left.values())
            if path in blocked or path not in changing:
                found.left_after += itertools.chain(*left.values())
                continue
            codes = {item.path: item.code for item in by_file[path] if item.code is not None}
            if path in modules:
                name, helpers = modules[path]
                codes[path] = codes[path].replace(f"from {PLACEHOLDER} import", f"from {name} import")
                found.helpers += [helpers] * (helpers.old != helpers.new and helpers not in found.helpers)
            file = project.documents[next(iter(codes))].file
            try:
                text = file.replace_code(codes)
                found.changes.append(Change(path, file.encode(file.text), file.encode(text)))
                found.left_after += _renumber(left, file, replace(file, text=text))
            except ValueError as error:
                plan.errors[path] = f"it cannot be written ({error})"
        if found.changes and not files.isdisjoint(plan.errors):
            blocked |= files
            sets[-1] = ChangeSet(left_before=found.left_before, left_after=found.left_before)
    return sets, sorted(blocked & changing - plan.errors.keys())


def _group_linked_files(plan: MigrationPlan, files: dict[Path, list[Outcome]]) -> Iterator[set[Path]]:
    documents = plan.project.documents
    links = []
    for result in plan.results:
        members = [documents[path].file.path if path in documents else path for path in result.group.paths]
        links += [(members[0], member) for member in members]
    return join_linked(sorted(files), links)


def _plan_helper_modules(plan: MigrationPlan, ready: set[Path]) -> dict[Path, tuple[str, Change]]:
    """Return, for each file that needs helpers, the name that it imports them from and the module's content."""
    by_release: dict[Release, dict[Path, Outcome]] = defaultdict(dict)
    for result in plan.results:
        by_release[result.choice.release] |= {
            item.path: item for item in result.outcomes if item.needs.names and item.path in ready
        }
    modules: dict[Path, tuple[str, Change]] = {}
    for release, outcomes in by_release.items():
        for folder, prefixes in place_modules(outcomes, plan.project).items():
            from fabric_compat.migrate.helpers.rendering import format_module, render_helpers

            needs = reduce(or_, (outcomes[user].needs for user in prefixes))
            text = format_module(render_helpers(needs, release), release)
            change = _name_module(folder, text, {other.path for _, other in modules.values()}, plan.project)
            modules |= {user: (prefix + change.path.stem, change) for user, prefix in prefixes.items()}
    return modules


def _name_module(folder: Path, text: str, taken: set[Path], project: Project) -> Change:
    """A module that an earlier migration wrote is the project's now. It is used if it fits, and never changed."""
    for number in itertools.count(1):
        path = folder / f"{MODULE_NAME}{f'_{number}' * (number > 1)}.py"
        if path in project.documents and project.documents[path].text == text:
            return Change(path, text.encode(), text.encode())
        if not (path in taken or os.path.lexists(path) or os.path.lexists(path.with_suffix(""))):
            break
    return Change(path, None, text.encode())


def _renumber(left: dict[Path, list[Line]], old: TextFile, new: TextFile) -> Iterator[Line]:
    for before, after in zip(old.documents, new.documents, strict=True) if any(left.values()) else ():
        lines = left.get(before.path, [])
        numbers = renumber_lines([line.code_line for line in lines], before.code, after.code)
        yield from (
            replace(line, line=after.find_file_line(number)) for line, number in zip(lines, numbers, strict=True)
        )
