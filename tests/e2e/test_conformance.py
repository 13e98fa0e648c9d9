"""Each old program prints what its real release printed. `conformance/README.md` says how to record one."""

import sys

import pytest

from support import COMMAND, ROOT, execute

FOLDER = ROOT / "tests" / "conformance"
CASES = sorted(path.stem for path in FOLDER.glob("cases/*.py"))
# `make test-full` runs the others on the oldest torch too.
QUICK_ON_OLDEST_TORCH = CASES[1::8]


@pytest.mark.parametrize(
    "case", [case if case in QUICK_ON_OLDEST_TORCH else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_old_program_prints_its_recorded_result(case):
    check = [sys.executable, FOLDER / "check.py", "--only", case]
    finished = execute([*check, "--", *COMMAND, "run", "--lightning", "{release}"], ROOT)
    assert finished.stdout == "1 passed, 0 failed\n"
