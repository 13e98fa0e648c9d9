"""Finds the source files of a program by following its imports. No data folder or environment is ever listed."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabric_compat.config.files import walk_up
from fabric_compat.config.project import read_text
from fabric_compat.utils.syntax import list_imports

MAX_SOURCE_FILES = 200
MAX_SOURCE_BYTES = 2 * 2**20


def find_script(script: str, is_module: bool = False, folder: Path = Path()) -> list[Path]:
    """Return the files that Python starts with for `python SCRIPT` or `python -m SCRIPT` in `folder`."""
    if is_module:
        return list(_find_module_files(f"{script}.__main__", [folder.resolve(), folder.resolve() / "src"]))
    path = (folder / script).resolve()
    return [path / "__main__.py" if os.path.isdir(path) else path]


def list_roots(scripts: Sequence[Path]) -> list[Path]:
    """Return the folders from which the scripts may import the project's own modules."""
    roots = walk_up([script.parent for script in scripts])
    return [*roots, *(root / "src" for root in roots if os.path.isdir(root / "src"))]


def read_program(scripts: Sequence[Path]) -> dict[Path, str]:
    """Return the text of the scripts and of the project's modules that they import, nearest first, up to the limits."""
    roots = list_roots(scripts)
    sources: dict[Path, str] = {}
    pending, seen, bytes_left = deque(scripts), set(), MAX_SOURCE_BYTES
    while pending and len(sources) < MAX_SOURCE_FILES:
        path = pending.popleft()
        if path in sources or not os.path.isfile(path) or os.path.getsize(path) > bytes_left:
            continue
        try:
            sources[path] = read_text(path)
        except ValueError:
            continue
        bytes_left -= len(sources[path])
        for module in list_imports(re.sub(r"#.*", "", sources[path])):
            name = module.lstrip(".")
            level = len(module) - len(name)
            if (key := (module, level and path.parent)) not in seen:
                seen.add(key)
                pending += _find_module_files(name, path.parents[level - 1 : level] if level else roots)
    return sources


def _find_module_files(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that importing `name` would run, from each root that has them."""
    for root in roots:
        stem = str(root)
        for part in name.split("."):
            stem = os.path.join(stem, part)
            yield from (Path(file) for file in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(file))
            if not os.path.isdir(stem):
                break
