"""Find the requirements that would install the old Lightning or torchmetrics again, and update them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.config.files import LOCK_FILES, REQUIREMENT_FILES, walk_up
from fabric_compat.config.project import CLAUSES, LIGHTNING_NAME, Pin, find_nearest_pins, read_setting
from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate.lines import split_lines
from fabric_compat.migrate.project.document import read_file
from fabric_compat.migrate.report import Line
from fabric_compat.migrate.writing import Change


@dataclass(frozen=True)
class _Package:
    code: str
    name: str
    pattern: str
    # The versions that migrated code needs, and a sample of them.
    specifier: str
    versions: tuple[str, ...]


_LIGHTNING = _Package(
    "FC570", "lightning", LIGHTNING_NAME, ">=2.6", tuple(f"2.{minor}.{end}" for minor in range(20) for end in range(12))
)
_METRICS = _Package(
    "FC571",
    "torchmetrics",
    "torchmetrics",
    ">=1.6",
    tuple(f"1.{minor}.{end}" for minor in range(20) for end in range(4)),
)
_TORCH = _Package(
    "", "torch", "(py)?torch", ">=2.1", tuple(version for version in _LIGHTNING.versions if version[:4] != "2.0.")
)


@dataclass(frozen=True)
class StalePin:
    pin: Pin
    package: _Package
    # Whether it is a plain version in a file that people write, and not an address or a part of a lock file.
    is_editable: bool

    @property
    def line(self) -> Line:
        advice = f"`{self.package.name}{self.package.specifier}` once the code is migrated"
        advice += "; `migrate` writes that only with `--update-pins`" if self.is_editable else ""
        note = Note(self.package.code, self.pin.specifier, advice)
        return Line(self.pin.path, self.pin.line, 1, note.code, note.message, False)


def find_stale_pins(folders: Sequence[Path], *, is_old: bool) -> list[StalePin]:
    """Return the stale pins in these folders and in the project's folders above them. `is_old` is about its code."""
    found: dict[tuple[Path, int, str], StalePin] = {}
    for folder in walk_up(folders):
        for pin, package, is_locked in _list_pins(folder):
            if _keeps_out(pin, package) and read_setting("lightning", pin.path.parent) != (pin.specifier, pin.path):
                is_editable = not is_locked and _update_line(_read_line(pin), package, renames=False) is not None
                found.setdefault((pin.path, pin.line, package.code), StalePin(pin, package, is_editable))
    # Only a project that leaves Lightning 1.x has to leave its torchmetrics too.
    is_old = is_old or any(stale.package is _LIGHTNING for stale in found.values())
    return [found[key] for key in sorted(found) if is_old]


def find_old_torch(folders: Sequence[Path]) -> list[Pin]:
    """Return the pins of a torch that is too old for Lightning 2.6. Others depend on it, so it is not edited."""
    pins = (pin for folder in walk_up(folders) for pin, package, _ in _list_pins(folder, [_TORCH]) if package is _TORCH)
    return [pin for pin in pins if _keeps_out(pin, _TORCH)]


def _list_pins(
    folder: Path, packages: Sequence[_Package] = (_LIGHTNING, _METRICS)
) -> Iterator[tuple[Pin, _Package, bool]]:
    for kind in (LOCK_FILES, REQUIREMENT_FILES):
        for path in kind.find_files(folder):
            with suppress(ValueError):
                for item in kind.read(path):
                    for package in packages:
                        if item.pin.specifier and re.fullmatch(package.pattern, item.name):
                            yield item.pin, package, kind is LOCK_FILES
    with suppress(ValueError):  # This also finds optional dependencies.
        yield from ((pin, _LIGHTNING, False) for pin in find_nearest_pins(folder))


def _keeps_out(pin: Pin, package: _Package) -> bool:
    try:
        return not any(map(pin.admits, package.versions))
    except ValueError:  # A pin that cannot be read was reported when the release was chosen, unless one was named.
        return False


def _read_line(pin: Pin) -> str:
    lines = split_lines(read_file(pin.path).text)
    return lines[pin.line - 1] if pin.line <= len(lines) else ""


def _update_line(line: str, package: _Package, *, renames: bool) -> str | None:
    """Return the line with the new versions, or `None` if it has a form that cannot be edited."""
    name = rf"(?<![\w./-])(?P<name>{package.pattern})(?P<extras> ?\[[\w, -]*\])?"
    forms = (
        # Poetry and Pipenv
        rf"{name}(?P<between>[\"']?\s*=\s*(?:\{{[^}}]*version\s*=\s*)?[\"'])(?:{CLAUSES}|\d[\w.*]*)(?=[\"'])",
        # pip, and conda with or without a build
        rf"{name}(?P<between>\s*\(?)(?:{CLAUSES})(?:=[\w*.]+)?",
    )
    found = next(filter(None, (re.search(form, line, re.IGNORECASE) for form in forms)), None)
    if found is None or "--hash" in line or line.rstrip().endswith("\\"):
        return None
    # `lightning` installs `pytorch-lightning` too. The separate packages of Lite and Fabric ended with 1.x.
    is_renamed = package is _LIGHTNING and (renames or not found["name"].lower().startswith("pytorch"))
    new = f"{package.name if is_renamed else found['name']}{found['extras'] or ''}{found['between']}{package.specifier}"
    return line[: found.start()] + new + line[found.end() :]


def update_pins(pins: Sequence[StalePin], *, needs_fabric: bool) -> list[Change]:
    """Return the changes that update the editable pins. `needs_fabric` says that the code imports `lightning`."""
    by_path: dict[Path, list[StalePin]] = defaultdict(list)
    for stale in pins:
        by_path[stale.pin.path] += [stale] * stale.is_editable
    changes = []
    for path, group in by_path.items():
        lines = split_lines((file := read_file(path)).text)
        for stale in group:
            old = lines[stale.pin.line - 1]
            lines[stale.pin.line - 1] = _update_line(old, stale.package, renames=needs_fabric) or old
        changes += [Change(path, file.encode(file.text), file.encode("".join(lines)))] * bool(group)
    return changes
