"""Compares what a program imports with the project's own modules and with what is installed."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from fabric_compat.config.files import INSTRUCTION_FILES, walk_up
from fabric_compat.config.packages import guess_package
from fabric_compat.config.requirements import Requirement
from fabric_compat.config.sources import list_roots, read_program
from fabric_compat.utils.package_names import PROVIDED_PACKAGES
from fabric_compat.utils.syntax import list_bound_imports, list_nodes

# `run` provides these, whatever is installed.
_PROVIDED = ("fabric_compat", *PROVIDED_PACKAGES)
_TENSORBOARD = "torch.utils.tensorboard"


def find_imports(scripts: Sequence[Path]) -> dict[str, Path]:
    """Return each top-level module that the program imports, with the nearest file that imports it."""
    found: dict[str, Path] = {}
    for path, code in read_program(scripts).items():
        for _, name, _ in list_bound_imports(list_nodes(code)):
            module = "tensorboard" if name.startswith(_TENSORBOARD) else name.partition(".")[0]
            found.setdefault(module, path)
    return found


def drop_own_packages(
    requirements: Mapping[str, Requirement], imports: Collection[str], scripts: Sequence[Path]
) -> dict[str, Requirement]:
    """Leave out the project itself, where its README tells readers to `pip install` it.

    The published package is another version of the code, and Python may import it instead of the checkout.
    """
    roots = list_roots(scripts)
    own = {guess_package(name) for name in imports if any((root / name / "__init__.py").is_file() for root in roots)}
    instructions = {path for folder in walk_up(roots) for path in INSTRUCTION_FILES.find_files(folder)}
    return {name: item for name, item in requirements.items() if name not in own or item.pin.path not in instructions}


def find_unlisted(
    imports: Mapping[str, Path], listed: Collection[str], scripts: Sequence[Path]
) -> Iterator[tuple[str, Path]]:
    """Yield each imported package that is neither installed nor listed, with the file that imports it."""
    roots = list_roots(scripts)
    for module, path in sorted(imports.items()):
        package = guess_package(module)
        is_listed = any(name == package or name.startswith(f"{package}-") for name in listed)
        is_own = any(os.path.exists(root / name) for root in (*roots, path.parent) for name in (module, f"{module}.py"))
        is_known = module in (*_PROVIDED, *sys.stdlib_module_names, *sys.modules)
        if not (is_listed or is_own or is_known or find_spec(module)):
            yield package, path
