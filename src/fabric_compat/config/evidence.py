"""Weighs what a project's files and source say about the release of Lightning that it was written for.

Only the pins in requirements and packaging files can raise an error. Any other evidence that is unreadable,
contradictory or out of date is passed over, and the reason says so.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from fabric_compat.config.files import INSTRUCTION_FILES, LOCK_FILES, REQUIREMENT_FILES, find_lightning_pins, walk_up
from fabric_compat.config.project import Pin, find_nearest_pins
from fabric_compat.config.series import SERIES, list_series
from fabric_compat.config.spellings import Spelling, find_spellings


def infer_release(folders: Sequence[Path], read_sources: Callable[[], Mapping[Path, str]]) -> tuple[str, str]:
    """Return the name of a release, or `"default"`, and the evidence for it.

    `read_sources` returns the program's files. It is not called when a requirements file settles the matter.
    """
    evidence = _Evidence(folders, read_sources)
    release, reason = (
        evidence.try_lock_files()
        or evidence.try_requirements()
        or evidence.try_instructions()
        or evidence.try_spellings()
        or ("2", f"{_join(evidence.pins)} is not a 1.x pin" if evidence.pins else "no release is named or pinned")
    )
    return "default" if release == "2" else release, "; ".join([reason, *evidence.passed_over])


def list_admitted(pins: Sequence[Pin]) -> list[str]:
    """Return the releases that every pin admits, oldest first. The last is the one that pip would install."""

    def is_admitted(series: str) -> bool:
        minors = [f"2.{minor}" for minor in range(20)] if series == "2" else [series]
        return any(all(pin.admits(f"{minor}.{patch}") for pin in pins) for minor in minors for patch in range(12))

    return list(filter(is_admitted, SERIES))


def _list_admitted_if_readable(pins: Sequence[Pin]) -> list[str]:
    try:
        return list_admitted(pins)
    except ValueError:
        return []


def _join(pins: Sequence[Pin]) -> str:
    return ", ".join(map(str, pins))


class _Evidence:
    """Each `try_` method returns a release and its reason, or None to leave the choice to weaker evidence."""

    def __init__(self, folders: Sequence[Path], read_sources: Callable[[], Mapping[Path, str]]) -> None:
        self.folders, self.read_sources = folders, read_sources
        self.passed_over: list[str] = []

    @cached_property
    def pins(self) -> list[Pin]:
        return list(next(filter(None, map(find_nearest_pins, self.folders)), []))

    @cached_property
    def spellings(self) -> list[Spelling]:
        return find_spellings(self.read_sources())

    def _find_objection(self, release: str) -> Spelling | None:
        """Return a spelling that the release did not have, preferring one of Lightning 2."""
        objections = [spelling for spelling in self.spellings if release not in spelling.releases]
        return max(objections, key=lambda spelling: spelling.releases == ("2",), default=None)

    def _pass_over(self, pins: Sequence[Pin], why: str) -> None:
        self.passed_over.append(f"ignoring {_join(pins)}, {why}")

    def try_lock_files(self) -> tuple[str, str] | None:
        if not (locked := find_lightning_pins(LOCK_FILES, self.folders)):
            return None
        if not (admitted := _list_admitted_if_readable(locked)):
            self._pass_over(locked, "which is no single release from 1.0 on")
            return None
        try:
            pins = self.pins
        except ValueError:  # The lock file makes an unreadable requirements file needless.
            pins = []
        release, objection = admitted[-1], self._find_objection(admitted[-1])
        is_contradicted = not _list_admitted_if_readable([*locked, *pins])
        if objection and (is_contradicted or _rules_out(objection, release)):
            self._pass_over(locked, f"which does not have {objection}")
        elif is_contradicted and self._measure_distance(pins[0]) < self._measure_distance(locked[0]):
            self._pass_over(locked, "which is further from the program")
        else:
            return release, f"{_join(locked)} is not a 1.x pin" if release == "2" else f"locked to {_join(locked)}"
        return None

    def _measure_distance(self, pin: Pin) -> int:
        folders = walk_up(self.folders)
        return next((index for index, folder in enumerate(folders) if folder in pin.path.parents), len(folders))

    def try_requirements(self) -> tuple[str, str] | None:
        if not (admitted := list_admitted(self.pins)):
            raise ValueError(f"No release from 1.0 to 1.9 satisfies {_join(self.pins)}. Choose one with --lightning.")
        # A Pipfile, a spec file or a folder of environments may narrow the choice, but never stops the program.
        known = {pin.specifier for pin in self.pins} | {pin.path for pin in self.pins}
        found = find_lightning_pins(REQUIREMENT_FILES, self.folders) if len(admitted) > 1 else []
        if others := [pin for pin in found if known.isdisjoint((pin.specifier, pin.path))]:
            if not (narrowed := _list_admitted_if_readable([*self.pins, *others])):
                self._pass_over(others, "which leaves no release from 1.0 on")
            elif (objection := self._find_objection(narrowed[-1])) and _rules_out(objection, narrowed[-1]):
                self._pass_over(others, f"which does not have {objection}")
            else:
                self.pins, admitted = [*self.pins, *others], narrowed
        return None if "2" in admitted else (admitted[-1], f"pinned by {_join(self.pins)}")

    def try_instructions(self) -> tuple[str, str] | None:
        mentioned = find_lightning_pins(INSTRUCTION_FILES, self.folders)
        if not mentioned or "2" in _list_admitted_if_readable(mentioned):
            return None
        if not (admitted := _list_admitted_if_readable([*self.pins, *mentioned])):
            self._pass_over(mentioned, "which leaves no release from 1.0 on")
        elif fitting := [release for release in admitted if not self._find_objection(release)]:
            return fitting[-1], f"suggested by {_join(mentioned)}"
        else:
            self._pass_over(mentioned, f"which does not have {self._find_objection(admitted[-1])}")
        return None

    def try_spellings(self) -> tuple[str, str] | None:
        telling = next((spelling for spelling in self.spellings if spelling.selects_release), None)
        admitted = list_admitted(self.pins)
        fitting = [release for release in admitted if not self._find_objection(release)]
        if telling and not fitting and all(spelling.releases != ("2",) for spelling in self.spellings):
            # No release had every spelling, as with a hook that is never called. Our Trainer accepts them all.
            counts = Counter(
                release for spelling in self.spellings if spelling.is_trainers for release in spelling.releases
            )
            fitting = sorted(
                (release for release in admitted if release != "2" and counts[release]), key=counts.__getitem__
            )
        return (fitting[-1], f"implied by {telling}") if telling and fitting else None


def _rules_out(objection: Spelling, release: str) -> bool:
    """Return whether a spelling outweighs a file: it is Lightning 2's, or the file's release had no Lite yet."""
    return objection.releases == ("2",) or release in list_series("1.0", "1.4")
