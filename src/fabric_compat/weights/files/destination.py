"""Which folders may be written, and putting a finished one in place of the last."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fabric_compat.utils.atomic import sync_folder
from fabric_compat.weights.files.folder import RECORD, weight_files
from fabric_compat.weights.files.manifest import CONVERSION, EXPORT, TAG, read_table
from fabric_compat.weights.files.tensors import read_header
from fabric_compat.weights.files.text import some_of
from fabric_compat.weights.planning.plan import Plan

_ELSEWHERE = "Choose another destination"


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def check_destination(path: Path, plan: Plan) -> None:
    target = real(path)
    inputs = {*plan.copies, *(source.path for recipe in plan.recipes for source in recipe.sources if source.path)}
    if target.is_relative_to(real(plan.source)) or any(real(path).is_relative_to(target) for path in inputs):
        raise ValueError(f"Writing {path} would change the source, {plan.source}. {_ELSEWHERE}, outside it.")
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{path} is a file. {_ELSEWHERE}.")
    if os.path.ismount(target) or target == real(Path()):
        raise ValueError(f"{path} is a mount point or the current folder, and cannot be replaced. Name a folder in it.")
    if foreign := _not_ours(target, CONVERSION if plan.record else EXPORT):
        raise ValueError(
            f"{path} holds what no earlier {CONVERSION if plan.record else EXPORT} wrote: {some_of(foreign)}. "
            f"{_ELSEWHERE}, or move that away."
        )


def _not_ours(folder: Path, kind: str) -> list[str]:
    names, table = sorted(set(os.listdir(folder)) - {".DS_Store"}), read_table(folder)
    if table is None or table["kind"] != kind:
        return names
    overwritten = [name for name in weight_files(folder) if kind == CONVERSION and _lacks_tag(folder / name)]
    return [name for name in names if name in overwritten or name not in (RECORD, *table["files"])]


def _lacks_tag(path: Path) -> bool:
    """Sound weights under the name of one of our shards may be the result of training. A damaged file is no loss."""
    try:
        return TAG not in (read_header(path).metadata or {})
    except ValueError:
        return False


@contextmanager
def staging(path: Path, plan: Plan) -> Iterator[Path]:
    """An empty folder beside the destination, which takes its place if the block succeeds."""
    target = real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:100]}.fabric-compat-"
    for stale in target.parent.glob(f"{glob.escape(prefix)}*"):
        _clear_if_abandoned(stale, target)
    (work := target.with_name(prefix + secrets.token_hex(8))).mkdir()
    try:
        with (work / "starting").open("wb") as lock:
            if _lock(lock):
                (work / "starting").rename(work / "lock")
            (new := work / "new").mkdir()
            yield new
            check_destination(path, plan)
            # A first conversion can be repeated. Waiting for the disk pays only where a crash would lose something.
            if (target / RECORD).exists() or not plan.reads_only_files:
                for written in (*new.iterdir(), new):
                    sync_folder(written)
            if target.exists():
                shutil.copymode(target, new)
                target.rename(work / "old")
            new.rename(target)
            sync_folder(target.parent)
    finally:
        _clear(work, target)


def _clear(work: Path, target: Path) -> None:
    if (work / "old").exists() and not target.exists():  # It ended between the two renames.
        (work / "old").rename(target)
    shutil.rmtree(work, ignore_errors=True)


def _clear_if_abandoned(work: Path, target: Path) -> None:
    with suppress(OSError), (work / "lock").open("r+b") as lock:
        if _lock(lock):
            # Where locks do not reach other machines its owner may live, and must not publish half a folder.
            _clear(work.rename(work.with_name(f"{work.name}-")), target)


def _lock(file: IO[bytes]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
