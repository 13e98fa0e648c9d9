"""Draw the losses of one old program on the real Lightning 1.5, under `fabric-compat run`, and after a naive port.

    python benchmarks/_loss_curves.py OLD_PYTHON docs/images/loss-curves.svg

OLD_PYTHON is a Python that has Lightning 1.5 and torch 1.13. `make bench` has none, so it leaves this script out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from _chart import line_chart
from _measuring import QUIET, heading, row

PROGRAM = Path(__file__).with_name("_old_trainer.py")
REAL = "The real Lightning 1.5"


def record_losses(command: list[str], source: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source, encoding="utf-8")
        environment = {**os.environ, **QUIET}
        output = subprocess.check_output([*command, "train.py"], cwd=folder, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old_python", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    source = PROGRAM.read_text(encoding="utf-8")
    run = [sys.executable, "-m", "fabric_compat", "run", "--lightning", "1.5"]
    curves = {
        REAL: record_losses([str(arguments.old_python.absolute())], source),
        "fabric-compat run": record_losses(run, source),
        "A naive port": record_losses([sys.executable], source.replace("gpus=0", 'accelerator="cpu"')),
    }
    heading("Run", "Last loss", "Largest difference from the real release")
    for name, losses in curves.items():
        difference = max(abs(loss - real) for loss, real in zip(losses, curves[REAL], strict=True))
        row(name, f"{losses[-1]:.4f}", f"{difference:.2g}")
    arguments.chart.write_text(line_chart("Training loss of one old program, by step", curves), encoding="utf-8")


if __name__ == "__main__":
    main()
