"""Count the recorded programs that give their old results in each way of keeping them. Run `make bench-alternatives`.

The argument is a folder that has a real release of Lightning in each of `1.0` to `1.9`, and their needs in `shared`.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from _measuring import heading, row

RECORDED = Path(__file__).resolve().parent.parent / "tests" / "conformance"
KINDS = {"Lite programs": RECORDED / "cases", "Trainer programs": RECORDED / "trainer"}
LITE_IMPORT = re.compile(r"^from \S+ import LightningLite(?: as (\w+))?(?=,|$)", re.MULTILINE)


def rename_class(program: str) -> str:
    return LITE_IMPORT.sub(
        lambda found: f"from lightning.fabric import Fabric as {found[1] or 'LightningLite'}", program
    )


def count_passes(cases: Path, command: list[str], *, renames: bool) -> str:
    """Return how many programs print their recorded result. The reason of each failure goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(cases, folder, dirs_exist_ok=True)
        if renames:
            for path in Path(folder).glob("*.py"):
                path.write_text(rename_class(path.read_text()))
        check = [sys.executable, RECORDED / "check.py", "--cases", folder, "--jobs", "2", "--", *command]
        *failures, summary = subprocess.run(check, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    print(*failures, sep="\n", file=sys.stderr)
    passed, failed = map(int, re.findall(r"\d+", summary))
    return f"{passed} of {passed + failed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", type=Path)
    releases = parser.parse_args().releases.resolve()
    pinned = f"PYTHONPATH={releases}/{{release}}:{releases}/shared"
    ways = {
        "Pin the old Lightning": (["env", pinned, sys.executable], False),
        "Lightning 2, with `LightningLite` renamed": ([sys.executable], True),
        "`fabric-compat run`": ([sys.executable, "-m", "fabric_compat", "run", "--lightning", "{release}"], False),
    }
    heading("Way", *KINDS)
    for name, (command, renames) in ways.items():
        row(name, *(count_passes(cases, command, renames=renames) for cases in KINDS.values()))


if __name__ == "__main__":
    main()
