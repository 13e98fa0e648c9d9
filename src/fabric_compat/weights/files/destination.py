"""Check that a folder may be written, and put the finished folder in its place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fabric_compat.utils.atomic import replace_folder, sync_folder
from fabric_compat.weights.files.folder import MANIFEST, TEMPLATES, list_weight_files
from fabric_compat.weights.files.manifest import CONVERSION, EXPORT, TAG, read_table
from fabric_compat.weights.files.tensors import read_header
from fabric_compat.weights.files.text import format_some
from fabric_compat.weights.planning.plan import ConversionPlan

_ELSEWHERE = "Choose another destination"


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def check_destination(path: Path, plan: ConversionPlan) -> None:
    target = real(path)
    inputs = {source.path for output in plan.outputs for source in output.sources if source.path}
    inputs.update(plan.source / copy for copy in plan.copies)
    if target.is_relative_to(real(plan.source)) or any(real(file).is_relative_to(target) for file in inputs):
        raise ValueError(f"Writing {path} would change the source, {plan.source}. {_ELSEWHERE}, outside it.")
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{path} is a file. {_ELSEWHERE}.")
    if os.path.ismount(target) or target == real(Path()):
        raise ValueError(f"{path} is a mount point or the current folder, and cannot be replaced. Name a folder in it.")
    if foreign := _list_foreign_files(target, CONVERSION if plan.manifest else EXPORT):
        raise ValueError(
            f"{path} holds what no earlier {CONVERSION if plan.manifest else EXPORT} wrote: {format_some(foreign)}. "
            f"{_ELSEWHERE}, or move that away."
        )


def _list_foreign_files(folder: Path, kind: str) -> list[str]:
    names, table = sorted(set(os.listdir(folder)) - {".DS_Store"}), read_table(folder)
    if table is None or table["kind"] != kind:
        return names
    if TEMPLATES in names and (folder / TEMPLATES).is_dir():
        names.remove(TEMPLATES)
        names += [f"{TEMPLATES}/{name}" for name in sorted(set(os.listdir(folder / TEMPLATES)) - {".DS_Store"})]
    overwritten = [name for name in list_weight_files(folder) if kind == CONVERSION and _lacks_tag(folder / name)]
    return [name for name in names if name in overwritten or name not in (MANIFEST, *table["files"])]


def _lacks_tag(path: Path) -> bool:
    """Return whether an intact file lacks our tag. It may then be the result of training; a damaged file is no loss."""
    try:
        return TAG not in (read_header(path).metadata or {})
    except ValueError:
        return False


@contextmanager
def staging(path: Path, plan: ConversionPlan) -> Iterator[Path]:
    """Yield an empty folder beside the destination, which takes its place if the block succeeds."""
    with replace_folder(target := real(path)) as new:
        yield new
        check_destination(path, plan)
        # A first conversion can be repeated. Waiting for the disk pays only where a crash would lose something.
        if (target / MANIFEST).exists() or not plan.reads_only_files:
            for written in (*new.rglob("*"), new):
                sync_folder(written)
