"""Print a change as a diff that `git apply` and `patch -p1` accept."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path

from fabric_compat.migrate.project.files import find_project_root
from fabric_compat.migrate.writing import Change


def format_diff(change: Change) -> bytes:
    """Compare bytes, so that the diff applies whatever the file's encoding, byte order mark and line ends."""
    name = _make_relative(change.path)
    old, new = (re.findall(rb"[^\n]*\n|[^\n]+", content or b"") for content in (change.old, change.new))
    before = b"/dev/null" if change.old is None else _quote(b"a/" + name)
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, before, _quote(b"b/" + name))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _make_relative(path: Path) -> bytes:
    """Return the path from the current folder, or from its own project if it lies elsewhere."""
    start = Path.cwd() if path.is_relative_to(Path.cwd()) else find_project_root(path.parent) or path.parent
    return os.fsencode(path.relative_to(start).as_posix())


def _quote(name: bytes) -> bytes:
    """Spell a name as git does: in quotes if it has special characters, and before a tab if it has spaces."""
    escaped = re.sub(rb'["\\\x00-\x1f\x7f]', lambda found: b"\\%03o" % found[0][0], name)
    return b'"%s"' % escaped if escaped != name else name + b"\t" * (b" " in name)
