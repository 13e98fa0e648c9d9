"""The time of `fabric-compat check` beside its peers, and how it grows. Run `make bench`.

Further arguments are folders of real projects to time. TorchFix is a peer if `torchfix` is on the PATH; it needs an
environment of its own. `--before FOLDER` adds the `src` folder of another checkout of this package.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = (Path(__file__).resolve().parent.parent / "examples" / "train.py").read_text()
CHECK = [sys.executable, "-m", "fabric_compat", "check"]
MIGRATE = [sys.executable, "-m", "fabric_compat", "migrate", "--write"]
ROUNDS = 3


def measure(command: list[str], folder: Path, env: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    finished = subprocess.run([*command, "."], cwd=folder, capture_output=True, env=os.environ | (env or {}))
    assert finished.returncode < 2 and b"Traceback" not in finished.stderr, finished.stderr
    return time.perf_counter() - start


def write_programs(folder: Path, scale: int) -> list[str]:
    for index in range(20 * scale):
        (folder / f"train{index}.py").write_text(EXAMPLE.replace("size=512", f"size={512 + index}"))
    return CHECK


def write_shared_helper(folder: Path, scale: int) -> list[str]:
    (folder / "util.py").write_text("def step(lite, loss):\n    lite.backward(loss)\n")
    program = "from util import step\n" + EXAMPLE.replace("self.backward(loss)", "step(self, loss)")
    for index in range(40 * scale):
        (folder / f"train{index}.py").write_text(program)
    return CHECK


def write_long_line(folder: Path, scale: int) -> list[str]:
    (folder / "train.py").write_text(f"{EXAMPLE}TEXT = '{'it came from a storm ' * 20_000 * scale}'\n")
    return CHECK


def write_long_outputs(folder: Path, scale: int) -> list[str]:
    outputs = [{"name": "stdout", "output_type": "stream", "text": [f"step {n}\n"]} for n in range(20_000 * scale)]
    cell = {"cell_type": "code", "metadata": {}, "outputs": outputs, "source": EXAMPLE.splitlines(True)}
    (folder / "train.ipynb").write_text(json.dumps({"cells": [cell], "nbformat": 4}, indent=1))
    return MIGRATE


def compare(folders: dict[str, Path], before: Path | None) -> None:
    peers = {"One process": ([*CHECK, "--jobs", "1"], None)}
    peers |= {"TorchFix": (["torchfix"], None)} if shutil.which("torchfix") else {}
    peers |= {"The other checkout": (CHECK, {"PYTHONPATH": str(before.resolve())})} if before else {}
    print(f"| Project | Lines | Seconds | {' | '.join(peers)} |\n|---|---|---|{'---|' * len(peers)}")
    for name, folder in folders.items():
        lines = sum(path.read_bytes().count(b"\n") for path in folder.rglob("*.py"))
        runs = [(CHECK, None), *peers.values()]
        rounds = [[measure(command, folder, env) for command, env in runs] for _ in range(ROUNDS)]
        ours, *others = map(min, zip(*rounds, strict=True))
        ratios = " | ".join(f"{other / ours:.1f} times as long" for other in others)
        print(f"| {name} | {lines:,} | {ours:.2f} | {ratios} |", flush=True)


def measure_growth() -> None:
    cases = {
        "Scripts that share a helper": write_shared_helper,
        "A long line": write_long_line,
        "`migrate --write` on a notebook with long outputs": write_long_outputs,
    }
    print("\n| Input | Seconds | With ten times as much |\n|---|---|---|")
    for name, write in cases.items():
        times: dict[int, list[float]] = {1: [], 10: []}
        for scale in (1, 10) * ROUNDS:
            with tempfile.TemporaryDirectory() as folder:
                times[scale].append(measure(write(Path(folder), scale), Path(folder)))
        small, large = map(min, times.values())
        print(f"| {name} | {small:.2f} | {large / small:.1f} times as long |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="*", type=Path)
    parser.add_argument("--before", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_programs(Path(name), 10)
        compare({"200 old programs": Path(name), **{path.name: path for path in args.projects}}, args.before)
    measure_growth()


if __name__ == "__main__":
    main()
