"""Seconds and peak private memory of a conversion, beside its peers. Run `make bench`, or this file with GiB.

The source is a Llama of TinyLlama's width in bfloat16, in shards of at most 128 MiB, and is in the page cache. The ways
take turns, each in a fresh process, and are measured from the end of their imports. None waits for the disk.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

ROUNDS, WORKERS, SHARD_BYTES, MIB = 5, 2, 2**27, 2**20
LITGPT = Path(__file__).resolve().parent.parent / ".venv-litgpt" / "bin" / "python"
WIDTH = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}

OURS = "from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert"
# The interpreter, what comes before the clock starts, and what is timed.
WAYS = {
    "`shutil.copytree`": (sys.executable, "import shutil", "shutil.copytree(src, dst)"),
    "To `mindformers`, fused": (
        sys.executable,
        OURS,
        f"convert(src, dst, 'mindformers', dict(qkv_concat=True), workers={WORKERS})",
    ),
    "To `litgpt`": (sys.executable, OURS, f"convert(src, dst, 'litgpt', workers={WORKERS})"),
    "litgpt's converter": (
        LITGPT,
        # It writes beside its input.
        "from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint as convert\n"
        "dst.mkdir(); [(dst / each.name).symlink_to(each) for each in src.iterdir()]",
        "convert(dst, model_name='tiny-llama-1.1b')",
    ),
    "transformers, load and save": (
        sys.executable,
        "from transformers import LlamaForCausalLM",
        f"LlamaForCausalLM.from_pretrained(src).save_pretrained(dst, max_shard_size={SHARD_BYTES})",
    ),
}
PROGRAM = """
import pathlib, sys, time
src, dst = map(pathlib.Path, sys.argv[1:])
report, sys.stdout = sys.stdout, sys.stderr
{}
print(file=report, flush=True)
input()
start = time.perf_counter()
{}
print(time.perf_counter() - start, file=report)
"""


def shapes_for(config: LlamaConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in LlamaForCausalLM(config).state_dict().items()}


def config_for(gibibytes: float) -> LlamaConfig:
    configs = (LlamaConfig(**WIDTH, num_hidden_layers=count) for count in (0, 1))
    ends, with_a_layer = (sum(2 * shape.numel() for shape in shapes_for(config).values()) for config in configs)
    layers = max(1, round((gibibytes * 2**30 - ends) / (with_a_layer - ends)))
    return LlamaConfig(**WIDTH, num_hidden_layers=layers, dtype="bfloat16")


def in_shards(shapes: dict[str, torch.Size]) -> Iterator[dict[str, torch.Size]]:
    shard = {}
    for key, shape in shapes.items():
        if 2 * sum(size.numel() for size in (shape, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[key] = shape
    yield shard


def write_source(folder: Path, gibibytes: float) -> None:
    (config := config_for(gibibytes)).save_pretrained(folder)
    values, homes = torch.randn(SHARD_BYTES // 2).bfloat16(), {}
    for at, shard in enumerate(in_shards(shapes_for(config))):
        tensors = {key: values[: shape.numel()].view(shape).clone() for key, shape in shard.items()}
        save_file(tensors, folder / (name := f"model-{at:05}.safetensors"), {"format": "pt"})
        homes |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def private_bytes(pid: int) -> int:
    """Of a process and its workers. Mapped files do not count, since the system can drop their pages at any time."""
    total = 0
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        total += 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
        total += sum(map(private_bytes, map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())))
    return total


def settle(source: Path) -> None:
    """The same start for every way. In a virtual machine, memory that has lain idle is many times slower to touch."""
    os.sync()
    for path in source.iterdir():
        shutil.copyfile(path, os.devnull)
    np.ones(2 * sum(path.stat().st_size for path in source.iterdir()), np.uint8)


def measured(way: tuple[object, str, str], source: Path, destination: Path) -> tuple[float, int]:
    """The seconds, and the most bytes by which private memory grew."""
    python, before, timed = way
    command = [python, "-c", PROGRAM.format(before, timed), source, destination]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        if process.stdout.readline():
            settle(source)
            start = peak = private_bytes(process.pid)
            process.stdin.write(b"\n")
            process.stdin.flush()
            while process.poll() is None:
                peak = max(peak, private_bytes(process.pid))
                time.sleep(0.01)
        if process.wait():
            log.seek(0)
            raise SystemExit(log.read())
        seconds = float(process.stdout.read())
    shutil.rmtree(destination)
    return seconds, peak - start


def report(gibibytes: float, root: Path) -> None:
    write_source(source := root / "source", gibibytes)
    sizes = [path.stat().st_size for path in source.glob("*.safetensors")]
    samples = {name: [] for name in WAYS}
    for name, way in list(WAYS.items()) * ROUNDS:
        samples[name].append(measured(way, source, root / "destination"))
    copy = statistics.median(seconds for seconds, _ in next(iter(samples.values())))
    for name, runs in samples.items():
        times, peaks = zip(*runs, strict=True)
        median, peak = statistics.median(times), max(peaks)
        print(
            f"| {sum(sizes) / 2**30:.1f} GiB | {name} | {median:.2f} ({min(times):.2f} to {max(times):.2f}) "
            f"| {median / copy:.2f}x | {peak / MIB:.0f} MiB | {peak / WORKERS / max(sizes):.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    print("| Source | Way | Seconds | Of the copy | Peak private memory | Of two shards |\n|---|---|---|---|---|---|")
    for size in map(float, sys.argv[1:] or (0.5, 5)):
        with tempfile.TemporaryDirectory() as name:
            report(size, Path(name))
