"""Compare the programs in `bridge_cases` with what the real old libraries returned."""

import json

import pytest

from fabric_compat.bridges.table import list_bridges
from support import ROOT, run

FOLDER = ROOT / "tests" / "bridge_cases"


def read_recording(program):
    return json.loads((FOLDER / f"{program}.json").read_text(encoding="utf-8"))["values"]


class Replay:
    """One run of a program under `fabric-compat run`. Make it in a module-scoped fixture, which its cases share."""

    def __init__(self, program, cwd):
        finished = run("--lightning", "1.7", FOLDER / f"{program}.py", cwd=cwd)
        self.recorded, self.result = read_recording(program), finished.result
        self.warnings = "\n".join([*self.result["warnings"], finished.stderr])

    def check(self, name, tolerance=1e-6):
        if name in self.result["errors"]:
            pytest.fail(self.result["errors"][name], pytrace=False)
        assert_same(self.result["values"][name], self.recorded[name], tolerance, name)


def assert_same(found, expected, tolerance, place):
    """Floats may differ by the tolerance. Everything else must be equal, and of the same type."""
    assert type(found) is type(expected), f"{place}: {found!r} != {expected!r}"
    if isinstance(expected, (list, dict)):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert len(found) == len(expected), f"{place}: {found!r} != {expected!r}"
        for key in keys:
            assert_same(found[key], expected[key], tolerance, f"{place}[{key!r}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10, nan_ok=True), place
    else:
        assert found == expected, place


def list_unused_bridges(folder, *replays):
    """Return the old spelling of each bridge in `bridges/<folder>` that gave no warning in these runs."""
    warnings = "\n".join(replay.warnings for replay in replays)
    bridges = [bridge for bridge in list_bridges() if bridge.library and bridge.library.folder == folder]
    warning = [bridge for bridge in bridges if not bridge.quiet]
    return [bridge.old for bridge in warning if f"{bridge.format_code()} `{bridge.old}`" not in warnings]
