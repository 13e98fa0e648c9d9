"""Each old program prints what its real release printed. `conformance/README.md` says how to record one."""

import sys

import pytest

from support import COMMAND, ROOT, execute

FOLDER = ROOT / "tests" / "conformance"
CASES = [f"{kind}/{path.stem}" for kind in ("cases", "trainer") for path in sorted(FOLDER.glob(f"{kind}/*.py"))]
# `make test` runs a sample from every release, and `make test-xla` a smaller one. `make test-full` runs all on both.
QUICK, QUICK_ON_OLDEST_TORCH = CASES[::4], CASES[4::16]


def mark(case):
    return () if case in QUICK_ON_OLDEST_TORCH else pytest.mark.slow if case in QUICK else pytest.mark.full


@pytest.mark.parametrize("case", [pytest.param(case, marks=mark(case)) for case in CASES])
def test_old_program_prints_its_recorded_result(case):
    kind, name = case.split("/")
    check = [sys.executable, FOLDER / "check.py", "--cases", FOLDER / kind, "--only", name]
    finished = execute([*check, "--", *COMMAND, "run", "--lightning", "{release}"], ROOT)
    assert finished.stdout == "1 passed, 0 failed\n"
