"""Seconds and extra memory of `Lite.save` for 1 GiB of weights, beside its peers. Run `make bench`."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from _measuring import heading, in_turns, ratio, row, save_and_sync, seconds_and_growth
from accelerate import Accelerator
from lightning.fabric import Fabric

from fabric_compat import Lite

ROUNDS = 7
SIZE = 2**30
BASELINE, OURS = "`torch.save` and a sync", "`Lite.save`"


def one_save(save: Callable[[Path], None]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.pt")
        measured = seconds_and_growth(partial(save, path))
        assert path.stat().st_size > SIZE
    return measured


def main() -> None:
    state = {f"weight{index}": torch.rand(SIZE // 4 // 64) for index in range(64)}
    ways = {
        BASELINE: partial(save_and_sync, state),
        OURS: partial(Lite(accelerator="cpu").save, state),
        "`Fabric.save`, no sync": partial(Fabric(accelerator="cpu").save, state=state),
        "Accelerate's `save`, no sync": partial(Accelerator(cpu=True).save, state),
    }
    samples = in_turns({name: partial(one_save, save) for name, save in ways.items()}, ROUNDS)
    seconds = {name: [value for value, _ in found] for name, found in samples.items()}
    heading("Save of 1 GiB", "Seconds", "Ratio", "Extra memory")
    for name, found in samples.items():
        time, extra = ratio(seconds[name], seconds[BASELINE]), max(grown for _, grown in found) / SIZE
        row(name, f"{statistics.median(seconds[name]):.2f}", time, f"{extra:.1%}")


if __name__ == "__main__":
    main()
