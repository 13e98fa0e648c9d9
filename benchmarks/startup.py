"""The time until the first training step beside plain Fabric, and of the commands that need no torch. Run `make bench`.

Time is on the clock, from before the process starts. The package is compiled to bytecode first, as pip does.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from _measuring import QUIET, heading, in_turns, ratio, row

import fabric_compat

COMMAND = ["-m", "fabric_compat"]
TRAINING = """
def train(library):
    model = torch.nn.Linear(32, 2)
    model, optimizer = library.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    library.backward(model(torch.ones(16, 32)).sum())
    optimizer.step()
    library.print(f"first step at {time.time()}")
    library.barrier()

processes = int(sys.argv[1])
flags = {"accelerator": "cpu", "devices": processes, **({"strategy": "ddp"} if processes > 1 else {})}
"""
OLD_PROGRAM = f"""
import sys, time, torch
from pytorch_lightning.lite import LightningLite
{TRAINING}
class Program(LightningLite):
    run = train

Program(**flags).run()
"""
FABRIC_PROGRAM = f"""
import sys, time, torch
from lightning.fabric import Fabric
{TRAINING}
Fabric(**flags).launch(train)
"""
LIGHT = {
    "`import fabric_compat`": ["-c", "import fabric_compat"],
    "`fabric-compat --help`": [*COMMAND, "--help"],
    "`fabric-compat explain`": [*COMMAND, "explain", "--gpus", "2", "--precision", "16"],
}


def python(words: list[str], folder: Path) -> str:
    finished = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout + finished.stderr


def seconds_to_end(words: list[str], folder: Path) -> float:
    start = time.perf_counter()
    python(words, folder)
    return time.perf_counter() - start


def seconds_to_first_step(words: list[str], folder: Path) -> float:
    start = time.time()
    return float(re.search(r"first step at ([\d.]+)", python(words, folder))[1]) - start


def report_light_commands(folder: Path, rounds: int) -> None:
    heading("Command", "Seconds", "Over `import torch`", "Imports torch")
    ways = {**LIGHT, "torch": ["-c", "import torch"]}
    samples = in_turns({name: partial(seconds_to_end, words, folder) for name, words in ways.items()}, rounds)
    for name, words in LIGHT.items():
        has_torch = bool(re.search(r"\| +torch$", python(["-X", "importtime", *words], folder), re.MULTILINE))
        found = ratio(samples[name], samples["torch"])
        row(name, f"{statistics.median(samples[name]):.2f}", found, "yes" if has_torch else "no")


def report_first_steps(folder: Path, rounds: int) -> None:
    (folder / "old.py").write_text(OLD_PROGRAM)
    (folder / "new.py").write_text(FABRIC_PROGRAM)
    heading("Processes", "Fabric, seconds", "`fabric-compat run`, over that")
    for processes in (1, 2):
        ways = {"ours": [*COMMAND, "run", "old.py", str(processes)], "Fabric": ["new.py", str(processes)]}
        timers = {name: partial(seconds_to_first_step, words, folder) for name, words in ways.items()}
        samples = in_turns(timers, max(2, rounds // processes), warms_up=processes == 1)
        found = ratio(samples["ours"], samples["Fabric"])
        row(processes, f"{statistics.median(samples['Fabric']):.1f}", found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="half as many on two processes")
    rounds = max(2, parser.parse_args().rounds)
    os.environ.update(QUIET)
    compileall.compile_dir(Path(fabric_compat.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        report_light_commands(Path(name), rounds)
        print()
        report_first_steps(Path(name), rounds)


if __name__ == "__main__":
    main()
