"""Seconds and extra memory of a save, beside its peers. Run `make bench`, or this file with sizes in GiB.

Every figure is the median of five saves of a model's weights to the temporary folder, taken in turns.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from _measuring import save_and_sync, seconds_and_growth
from accelerate import Accelerator
from lightning.fabric import Fabric

from fabric_compat.checkpoint import Checkpoint

ROUNDS = 5


def report(gibibytes: int, root: Path) -> None:
    model = torch.nn.ParameterList(torch.rand(2**22) for _ in range(64 * gibibytes))
    state, copies = {"model": model}, [weight.detach().clone() for weight in model]
    fabric, accelerator = Fabric(accelerator="cpu"), Accelerator(cpu=True)
    accelerator.prepare(model)
    folder, background = root / "each", Checkpoint(root / "background", max_to_keep=1)
    background.save(state, blocking=False)
    ways = {
        "`torch.save` and a sync": lambda: save_and_sync(model.state_dict(), folder / "a.pt"),
        "`Checkpoint.save`": lambda: Checkpoint(folder).save(state),
        "`Fabric.save`, no sync": lambda: fabric.save(folder / "a.pt", state),
        "Accelerate's `save_state`, no sync": lambda: accelerator.save_state(folder),
        "One copy in memory": lambda: [copy.copy_(weight.detach()) for copy, weight in zip(copies, model, strict=True)],
        "`Checkpoint.save(blocking=False)`, repeated": lambda: background.save(state, blocking=False),
    }
    samples = {name: [] for name in ways}
    for name, action in list(ways.items()) * ROUNDS:
        background.wait()
        folder.mkdir()
        samples[name].append(seconds_and_growth(action))
        background.wait()
        shutil.rmtree(folder)
    medians = [[statistics.median(column) for column in zip(*sample, strict=True)] for sample in samples.values()]
    for index, (name, (seconds, grown)) in enumerate(zip(ways, medians, strict=True)):
        peer = medians[0 if index < 4 else 4][0]
        print(f"| {gibibytes} GiB | {name} | {seconds:.2f} | {seconds / peer:.2f}x | {grown / gibibytes / 2**30:.0%} |")


if __name__ == "__main__":
    print("| State | Save | Seconds | Ratio | Extra memory |\n|---|---|---|---|---|")
    for size in map(int, sys.argv[1:] or (1, 4)):
        with tempfile.TemporaryDirectory() as name:
            report(size, Path(name))
