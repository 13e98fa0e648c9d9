"""The time of a Trainer's step under `run`, beside Lightning 2's own Trainer.

Set OLD_PYTHON to the Python of an environment with a real Lightning 1.9 to add that release. Each way is a process that
stays alive and trains one epoch when it is asked, so that the ways can take short turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from _measuring import QUIET, heading, in_turns, ratio, row

PROGRAM = Path(__file__).with_name("_trainer_program.py")
RUN = [sys.executable, "-m", "fabric_compat", "run", "--lightning"]
BASELINE = "Lightning 2's own Trainer"
WAYS = {
    BASELINE: [sys.executable],
    "the same again, to show the noise": [sys.executable],
    "the same with the old `zero_grad`": ["env", "LEAVES_ZEROS=1", sys.executable],
    "`run --lightning 1.9`": [*RUN, "1.9"],
    "`run --lightning 1.4`": [*RUN, "1.4"],
    **({"the real 1.9, on its own torch": [os.environ["OLD_PYTHON"]]} if "OLD_PYTHON" in os.environ else {}),
}
# A width and a batch size. The first has almost nothing to compute, so it shows the loop's own cost. The second spends
# its time on the weights, so it shows the cost of the old `zero_grad`, which leaves zeros.
MODELS = {"tiny": ("8", "32"), "wide, small batch": ("512", "32"), "wide, large batch": ("512", "256")}
ROUNDS = 60


def ask_for_epoch(process: subprocess.Popen) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure(sizes: tuple[str, str]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        start = partial(subprocess.Popen, cwd=folder, env=os.environ | QUIET, **pipes)
        processes = {name: stack.enter_context(start([*words, PROGRAM, *sizes])) for name, words in WAYS.items()}
        return in_turns({name: partial(ask_for_epoch, process) for name, process in processes.items()}, ROUNDS)


if __name__ == "__main__":
    heading("Model", "Way", "Step (µs)", "Over Lightning 2")
    for model, sizes in MODELS.items():
        samples = measure(sizes)
        for name, times in samples.items():
            row(model, name, f"{statistics.median(times) * 1e6:.0f}", ratio(times, samples[BASELINE]))
