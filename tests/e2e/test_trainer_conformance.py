"""Drawn Trainer programs and short scenarios do what they did on each real release."""

import json

import pytest

from conformance.check import find_first_difference
from support import ROOT, run

FOLDER = ROOT / "tests" / "conformance" / "generated"
QUICK = ("1.0", "1.4", "1.5", "1.9")
RELEASES = [
    pytest.param(release, marks=pytest.mark.slow if release in QUICK else pytest.mark.full)
    for release in (f"1.{minor}" for minor in range(10))
]
# The seeds that are known to differ. The manual's limits of the Trainer give the causes.
KNOWN_DIFFERENCES = {"1.0": [46, 56], "1.2": [31, 55], "1.4": [1]}


def list_differences(release, part, found):
    recorded = json.loads((FOLDER / f"{release}.json").read_text())[part]
    assert len(recorded) > 15
    differences = {name: find_first_difference(value, found[name], 1e-4, name) for name, value in recorded.items()}
    return {name: difference for name, difference in differences.items() if difference}


@pytest.mark.parametrize("release", RELEASES)
def test_drawn_programs_have_the_recorded_hooks_files_and_weights(release, tmp_path):
    found = run("--lightning", release, FOLDER / "program.py", release, "0", "60", cwd=tmp_path).result
    differences = list_differences(release, "drawn", found)
    assert {int(seed) for seed in differences} == set(KNOWN_DIFFERENCES.get(release, ())), differences


@pytest.mark.parametrize("release", RELEASES)
def test_scenarios_have_their_recorded_results(release, tmp_path):
    found = run("--lightning", release, FOLDER / "scenarios.py", release, cwd=tmp_path).result
    assert list_differences(release, "scenarios", found) == {}
