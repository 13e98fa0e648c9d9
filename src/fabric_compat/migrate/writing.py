"""Write several files so that either all of them change or none does."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.utils.atomic import make_temporary_name


@dataclass(frozen=True)
class Change:
    """A file's content before and after. `old` is `None` for a new file."""

    path: Path
    old: bytes | None
    new: bytes


class WriteError(Exception):
    """One file could not be written, so none was."""

    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"it cannot be written ({error.strerror or error})")
        self.path = path


def write_together(changes: Sequence[Change]) -> None:
    """Write each new content beside its file, and only then put them all in place.

    A file keeps its mode and its owner, and a link goes on pointing at it.
    """
    drafts: list[tuple[Path, Path | None, Path]] = []
    temporary: list[Path] = []
    done = 0
    try:
        for change in changes:
            _check_unchanged(change, target := change.path.resolve())
            # The old content is written out too, so that putting it back needs no room on the disk.
            backup = None if change.old is None else _write_draft(target, change.old, temporary)
            drafts.append((_write_draft(target, change.new, temporary), backup, target))
        for change, (draft, _, target) in zip(changes, drafts, strict=True):  # noqa: B007
            os.replace(draft, target)
            done += 1
    except BaseException as error:
        for _, backup, target in reversed(drafts[:done]):
            os.replace(backup, target) if backup else target.unlink()
        if isinstance(error, OSError):
            raise WriteError(change.path, error) from None
        raise
    finally:
        for path in temporary:
            path.unlink(missing_ok=True)


def _check_unchanged(change: Change, target: Path) -> None:
    if (target.read_bytes() if os.path.lexists(target) else None) != change.old:
        raise OSError("it has changed since it was read")
    if change.old is not None and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def _write_draft(target: Path, content: bytes, temporary: list[Path]) -> Path:
    draft = target.with_name(make_temporary_name())
    with draft.open("xb") as file:
        temporary.append(draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    owner = (target if target.exists() else target.parent).stat()
    with suppress(OSError, AttributeError):  # Only root can give a file away, and Windows has no such owners.
        os.chown(draft, owner.st_uid, owner.st_gid)
    with suppress(OSError):
        shutil.copymode(target, draft)
    return draft
