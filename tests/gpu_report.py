"""`gpu_report.py FILE ARGUMENTS...` runs Python with the arguments, and writes a report to attach to a bug.

The report has the versions, the cards and the command's output. It also goes to the terminal.
"""

import platform
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import torch

PACKAGES = ("torch", "lightning", "pytorch-lightning", "torchmetrics", "deepspeed", "triton", "numpy")


def describe_machine():
    versions = {package.name.lower().replace("_", "-"): package.version for package in distributions()}
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if cards and torch.distributed.is_nccl_available() else None
    yield f"Python {platform.python_version()} on {platform.platform()}\n"
    yield ", ".join(f"{name} {versions.get(name, 'missing')}" for name in PACKAGES) + "\n"
    yield f"CUDA {torch.version.cuda}, NCCL {nccl}, real cards: {', '.join(cards) or 'none'}\n\n"


def main(path, *arguments):
    Path(path).parent.mkdir(exist_ok=True)
    with (
        open(path, "w", encoding="utf-8") as report,
        subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True) as process,
    ):
        for lines in (describe_machine(), process.stdout):
            for line in lines:
                print(line, end="", flush=True)
                report.write(line)
    print(f"The report is in {path}.")
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
