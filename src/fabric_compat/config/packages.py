"""Collects every package that a project asks for, and knows the names under which packages are imported."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fabric_compat.config.files import INSTRUCTION_FILES, LOCK_FILES, REQUIREMENT_FILES, FileKind, walk_up
from fabric_compat.config.project import format_path
from fabric_compat.config.requirements import Requirement, normalize_name

# Names that conda, or a habit, has for a package that pip knows by another.
_PIP_NAMES = {
    "pytorch": "torch",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
    "matplotlib-base": "matplotlib",
    "numpy-base": "numpy",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "msgpack-python": "msgpack",
    "pytables": "tables",
    "python-graphviz": "graphviz",
    "python-xxhash": "xxhash",
    "sklearn": "scikit-learn",
    "pyg": "torch-geometric",
    "pytorch-scatter": "torch-scatter",
    "pytorch-sparse": "torch-sparse",
    "pytorch-cluster": "torch-cluster",
}
_IMPORTED_AS = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dotenv": "python-dotenv",
    "git": "gitpython",
    "hydra": "hydra-core",
    "pkg_resources": "setuptools",
    "pl_bolts": "lightning-bolts",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_FOR_DEVELOPERS = r"(?:^|[-_.])(?:dev|docs?|tests?|lint)(?:$|[-_.])"


def guess_package(module: str) -> str:
    """Return the name under which pip probably knows a top-level module."""
    return _IMPORTED_AS.get(module) or normalize_name(module)


def collect_requirements(starts: Sequence[Path]) -> tuple[dict[str, Requirement], list[str]]:
    """Return the project's packages by name, each with its strongest pin, and the files that could not be read.

    A lock file gives the versions of the packages that the other files list. The rest of it follows from those.
    """
    unreadable: list[str] = []
    locked, listed, mentioned = (
        _read_files(kind, starts, unreadable) for kind in (LOCK_FILES, REQUIREMENT_FILES, INSTRUCTION_FILES)
    )
    found: dict[str, Requirement] = {}
    for requirement in [*(listed or locked), *mentioned]:
        known = found.get(requirement.name)
        if known is None or (requirement.pin.specifier and not (known.pin.specifier or known.url)):
            found[requirement.name] = requirement
    for requirement in reversed(locked):
        if known := found.get(requirement.name):
            found[known.name] = replace(known, pin=requirement.pin, conda_build=requirement.conda_build)
    return found, unreadable


def _read_files(kind: FileKind, starts: Sequence[Path], unreadable: list[str]) -> list[Requirement]:
    """Read the files of one kind in every folder of the project, nearest first."""
    found: list[Requirement] = []
    for path in (path for folder in walk_up(starts) for path in kind.find_files(folder)):
        try:
            found += () if re.search(_FOR_DEVELOPERS, path.stem) else kind.read(path)
        except ValueError:
            unreadable.append(format_path(path))
    return [replace(item, name=_PIP_NAMES.get(item.name, item.name)) for item in found if _applies_here(item.marker)]


def _applies_here(marker: str) -> bool:
    from packaging.markers import Marker

    try:
        return not marker or Marker(marker).evaluate()
    except (ValueError, KeyError):
        return True
