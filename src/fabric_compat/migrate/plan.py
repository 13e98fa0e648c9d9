"""Work out what a migration would change in each file under the given paths. Nothing here writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fabric_compat.config.releases import Release, ReleaseChoice
from fabric_compat.migrate.project.config import Selection
from fabric_compat.migrate.project.document import Document, read_document
from fabric_compat.migrate.project.files import is_source, neighbours, source_files
from fabric_compat.migrate.project.modules import Modules, programs

if TYPE_CHECKING:
    from fabric_compat.migrate.outcome import Outcome

_LIGHTNING = re.compile(r"\b(?:from|import)\b[^\n]*\b(?:(?:pytorch_)?lightning(?:_\w+)?|fabric_compat)\b|TODO\(FC")
_LITE = re.compile(r"\bLightningLite\b|\b_LiteModule\b|\.lite\b|\blightning_lite\b|\bfabric_compat\b")
_FABRIC = re.compile(r"\bFabric\b")


@dataclass
class MigrationPlan:
    outcomes: list[Outcome] = field(default_factory=list)
    # Why a file could not be read or rewritten.
    errors: dict[Path, str] = field(default_factory=dict)
    choices: list[ReleaseChoice] = field(default_factory=list)
    files: int = 0


def plan(paths: Sequence[Path], target: Literal["fabric", "lite"], selection: Selection) -> MigrationPlan:
    result = MigrationPlan()
    asked = _read_documents(_list_requested_files(paths, selection), result.errors)
    result.files = len(asked) + len(result.errors)
    around = (neighbour for path in _roots(paths) for neighbour in neighbours(path) if neighbour not in asked)
    documents = _read_documents(around, {}) | asked
    # Most files never name Lightning, and are dismissed without being parsed.
    relevant = [path for path, document in documents.items() if _names_lightning(document.code)]
    if not relevant:
        return result
    from fabric_compat.migrate.outcome import run_rules  # libcst takes a while to import.

    modules = Modules(documents)
    for files in _group_into_programs(relevant, documents, modules, selection):
        if wanted := sorted(files & asked.keys()):
            first = next((path for path in wanted if path in relevant), wanted[0])
            choice = selection.release_for(first, {file: documents[file].code for file in sorted(files)})
            result.choices += [choice] * (choice not in result.choices)
            members = [documents[file] for file in sorted(files)]
            result.outcomes += run_rules(members, wanted, modules, choice.release, target, selection, result.errors)
    result.outcomes.sort(key=lambda outcome: outcome.document.path)
    return result


def _names_lightning(code: str) -> bool:
    return any(word in code for word in ("lightning", "fabric_compat", "TODO(FC")) and bool(_LIGHTNING.search(code))


def _roots(paths: Sequence[Path]) -> Iterable[Path]:
    """One path for each folder, since the files of a folder have the same neighbours."""
    return {path if path.is_dir() else path.parent / "*": path for path in paths}.values()


def _list_requested_files(paths: Sequence[Path], selection: Selection) -> Iterator[Path]:
    for path in paths:
        files = source_files(path) if path.is_dir() else [path]
        yield from (file for file in files if not selection.excludes(file))


def _read_documents(paths: Iterable[Path], errors: dict[Path, str]) -> dict[Path, Document]:
    documents = {}
    for path in dict.fromkeys(
        path.resolve() if path.is_symlink() and is_source(path.resolve()) else path for path in paths
    ):
        try:
            documents[path] = read_document(path)
        except (OSError, ValueError) as error:
            errors[path] = getattr(error, "strerror", None) or str(error)
    return documents


def _group_into_programs(
    relevant: Sequence[Path], documents: Mapping[Path, Document], modules: Modules, selection: Selection
) -> list[set[Path]]:
    """Group each file that uses Lite with the files that it shares objects with. Any other file stands alone."""
    seeds = [path for path in relevant if _uses_lite(documents[path].code, selection.release_for(path, {}).release)]
    imports = (
        {path: set(modules.imported_by(path, document.code)) for path, document in documents.items()} if seeds else {}
    )
    found = programs(seeds, imports)
    grouped = set().union(*found)
    return found + [{path} for path in relevant if path not in grouped]


def _uses_lite(code: str, release: Release) -> bool:
    return bool(_LITE.search(code) or (release.has_old_fabric and _FABRIC.search(code)))
