"""Recorded programs under `--accelerator gpu`. The simulator computes with the CPU's kernels, so their results hold."""

import sys

import pytest

from support import COMMAND, ROOT, execute
from support.cards import ALL_CARDS, IS_SIMULATED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_SIMULATED, reason="a real card rounds differently")]

FOLDER = ROOT / "tests" / "conformance"
QUICK = []
OTHERS = sorted(path.stem for path in FOLDER.glob("cases/*.py"))


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in OTHERS)])
def test_old_program_prints_its_recorded_result_on_cards(case):
    cards = ["env", *(f"{name}={value}" for name, value in ALL_CARDS.items())]
    command = [*cards, *COMMAND, "run", "--lightning", "{release}", "--accelerator", "gpu"]
    finished = execute([sys.executable, FOLDER / "check.py", "--only", case, "--", *command], ROOT)
    assert finished.stdout == "1 passed, 0 failed\n"
