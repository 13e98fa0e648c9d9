"""Writes the report of `fabric-compat doctor`."""

from __future__ import annotations

import platform
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabric_compat.config.files import list_folder
from fabric_compat.config.packages import collect_requirements, guess_package
from fabric_compat.config.project import format_path
from fabric_compat.doctor.environment import describe_hardware, list_installed
from fabric_compat.doctor.imports import drop_own_packages, find_imports, find_unlisted
from fabric_compat.doctor.plan import BRIDGED, Diagnosis, build_pip_arguments, diagnose, explain_left_out
from fabric_compat.utils.columns import align_columns
from fabric_compat.utils.package_names import HELD_DISTRIBUTIONS


def find_scripts(path: Path) -> list[Path]:
    """Return the file itself, or the Python files at the top of a folder, or else those one level down."""
    if not path.is_dir():
        return [path]
    top = [path / name for name in list_folder(path) if name.endswith(".py") and name != "setup.py"]
    folders = [path / name for name in list_folder(path)[:100] if "." not in name]
    return top or [folder / name for folder in folders for name in list_folder(folder) if name.endswith(".py")]


def write_report(folders: Sequence[Path], scripts: Sequence[Path], release: str) -> Iterator[str]:
    """Yield the lines of the report. The last is the pip command, unless there is nothing to install."""
    installed = list_installed()
    yield from align_columns(
        [
            ("Python", f"{platform.python_version()} ({sys.executable})"),
            *((name, installed[name].version if name in installed else "not installed") for name in HELD_DISTRIBUTIONS),
            ("Hardware", describe_hardware()),
            ("Release", release),
        ]
    )
    yield ""
    requirements, unreadable = collect_requirements(folders)
    modules = find_imports(scripts)
    requirements = drop_own_packages(requirements, modules, scripts)
    diagnoses = list(diagnose(requirements, installed, set(map(guess_package, modules))))
    yield from (f"{path} could not be read, so its packages are not listed." for path in unreadable)
    if diagnoses:
        yield from align_columns(
            [("Package", "Wanted", "Where", "Installed", "What to do"), *map(_format_row, diagnoses)]
        )
    else:
        yield "Every package that the project lists is installed." if requirements else "The project lists no packages."
    yield ""
    if unlisted := list(find_unlisted(modules, requirements, scripts)):
        yield "The program also imports these packages, which are not installed and which the project does not list."
        yield "Some may be optional, or have another name for pip. Check each name before you install it."
        yield from align_columns(
            [(f"  {name}", f"imported in {format_path(path)}", explain_left_out(name)) for name, path in unlisted]
        )
        yield ""
    yield f"`fabric-compat run` bridges removed names of {', '.join(BRIDGED[:-1])} and {BRIDGED[-1]}."
    if arguments := build_pip_arguments(diagnoses, installed):
        yield "This command installs the project's packages, and holds torch and Lightning at their versions."
        yield "If pip cannot find, build or reconcile a package, drop its version or install it alone with --no-deps."
        yield ""
        yield shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    elif not unlisted:
        yield "There is nothing for pip to install."


def _format_row(diagnosis: Diagnosis) -> tuple[str, ...]:
    name, pin = diagnosis.requirement.name, diagnosis.requirement.pin
    place = f"{format_path(pin.path)}:{pin.line}"
    return name, pin.specifier or "any", place, diagnosis.installed_version or "missing", diagnosis.action
