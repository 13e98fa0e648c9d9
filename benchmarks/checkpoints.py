"""Seconds and extra memory of a save and of a restore, beside their peers. Run `make bench`, or this file.

The state is a model with Adam, 1 GiB in all, in the temporary folder. Arguments choose among the set-ups: `one` is one
process, and `fsdp`, `fsdp2`, `zero3` and `ddp_sharded` are four ranks. A figure is the median over rounds of the
slowest or largest rank. A restore reads from the page cache, into objects that have their state already.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _measuring import QUIET, heading, in_turns, row, save_and_sync, seconds_and_growth
from accelerate import Accelerator
from lightning.fabric.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.distributed.fsdp import fully_shard

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint

ROUNDS, RANKS, LAYERS, WIDTH = 5, 4, 85, 1024
STATE_BYTES = 3 * 4 * LAYERS * WIDTH**2
ZERO_3 = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 2**22, "stage3_prefetch_bucket_size": 2**22}}
STRATEGIES = {
    "one": lambda: "auto",
    "fsdp2": lambda: "ddp",
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={torch.nn.Linear}),
    "zero3": lambda: DeepSpeedStrategy(config=ZERO_3),
    "ddp_sharded": lambda: "ddp_sharded",
}


def build_state(lite, setup):
    """Return a model and its optimizer after one step. `one` and `fsdp2` are plain torch, which every peer takes."""
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for module in (*model, model) if setup == "fsdp2" else ():
        fully_shard(module)
    optimizer, is_plain = torch.optim.Adam(model.parameters()), setup in ("one", "fsdp2")
    if not is_plain:
        model, optimizer = lite.setup(model, optimizer)
    loss = model(torch.ones(1, WIDTH)).sum()
    loss.backward() if is_plain else lite.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def list_peers(state, folder):
    """Return the functions that save and restore, by name."""

    def get_state():
        return {name: part.state_dict() for name, part in state.items()}

    def load_state(saved):
        for name, part in state.items():
            part.load_state_dict(saved[name])

    def load_with_dcp():
        dcp.load(saved := get_state(), checkpoint_id=folder)
        load_state(saved)

    file = folder / f"{dist.get_rank() if dist.is_initialized() else 0}.pt"
    peers = {
        "`torch.save` and a sync": (
            lambda: save_and_sync(get_state(), file),
            lambda: load_state(torch.load(file, weights_only=False)),
        ),
        "`torch.distributed.checkpoint`": (lambda: dcp.save(get_state(), checkpoint_id=folder), load_with_dcp),
    }
    if not dist.is_initialized():  # Accelerate shards only on GPUs.
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(*state.values())
        peers["Accelerate, no sync"] = (lambda: accelerator.save_state(folder), lambda: accelerator.load_state(folder))
    return peers


def measure(lite, folder, ways):
    """Return, for each way, the seconds and the bytes of its save and of its restore."""

    def run_round(actions):
        if lite.is_global_zero:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        figures = []
        for action in actions:
            lite.barrier()
            figures += seconds_and_growth(action)
        return lite.all_gather(torch.tensor(figures, dtype=torch.float64)).view(-1, len(figures)).amax(0).tolist()

    samples = in_turns({name: lambda actions=actions: run_round(actions) for name, actions in ways.items()}, ROUNDS)
    return {name: list(map(statistics.median, zip(*rounds, strict=True))) for name, rounds in samples.items()}


class Benchmark(Lite, release="2"):
    def run(self, setup, root):
        warnings.simplefilter("ignore")
        folder = Path(root, "each")
        state = build_state(self, setup)
        ways = {"`Checkpoint`": (lambda: Checkpoint(folder).save(state), lambda: Checkpoint(folder).restore(state))}
        # The peers cannot take the shards of the other strategies, so they get the same state under FSDP2.
        ways |= list_peers(state if setup in ("one", "fsdp2") else build_state(self, "fsdp2"), folder)
        figures = measure(self, folder, ways)
        peers = {name: found for name, found in figures.items() if name != "`Checkpoint`"}
        fastest_save = min(found[0] for name, found in peers.items() if "no sync" not in name)
        fastest_restore, shard = min(found[2] for found in peers.values()), STATE_BYTES / self.world_size
        for name, (save, save_bytes, restore, restore_bytes) in figures.items() if self.is_global_zero else ():
            saving = f"{save:.2f} s, {save / fastest_save:.2f}x", f"{save_bytes / shard:.0%}"
            row(
                setup,
                name,
                *saving,
                f"{restore:.2f} s, {restore / fastest_restore:.2f}x",
                f"{restore_bytes / shard:.0%}",
            )
        if setup == "one":
            report_background(state, Path(root, "background"))


def report_background(state, folder):
    checkpoint, moments = Checkpoint(folder, max_to_keep=1), state["optimizer"].state.values()
    tensors = [*state["model"].state_dict().values(), *(value for values in moments for value in values.values())]
    copies = [tensor.clone() for tensor in tensors]

    def time_call(action):
        checkpoint.wait()
        return seconds_and_growth(action)[0]

    ways = {
        "copy": lambda: time_call(lambda: list(map(torch.Tensor.copy_, copies, tensors))),
        "save": lambda: time_call(lambda: checkpoint.save(state, blocking=False)),
    }
    copy, save = map(statistics.median, in_turns(ways, ROUNDS).values())
    checkpoint.wait()
    row("one", "`blocking=False`, against one copy in memory", f"{save:.2f} s, {save / copy:.2f}x", "", "", "")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        _, root, setup = sys.argv[1:]
        Benchmark("cpu", STRATEGIES[setup](), 1 if setup == "one" else RANKS).run(setup, root)
    else:
        heading("Set-up", "Way", "Save", "Extra memory", "Restore", "Extra memory")
        for setup in sys.argv[1:] or STRATEGIES:
            with tempfile.TemporaryDirectory() as root:
                # With a fixed threshold, freed tensors go back to the system, so that growth is what a call needs.
                env = {**os.environ, **QUIET, "MALLOC_MMAP_THRESHOLD_": str(2**17)}
                found = subprocess.run(
                    [sys.executable, __file__, "--in", root, setup],
                    env=env,
                    check=True,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            print(*(line for line in found.stdout.splitlines() if line.startswith("|")), sep="\n", flush=True)
