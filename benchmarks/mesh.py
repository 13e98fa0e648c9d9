"""A training step on a mesh, beside the same Llama parallelised by hand with torch's API. Run `make bench`.

A second table has `FullyShard` beside `fully_shard` by hand and Fabric's FSDP strategy. All ways run in the same CPU
processes, in turns. A ratio is the median over the rounds, with its quartiles.
"""

import ctypes
import gc
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
import transformers
from _measuring import heading, in_turns, ratio
from lightning.fabric.strategies import FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from fabric_compat import Lite
from fabric_compat.distribution import DeviceMesh, FullyShard, LayoutMap, ModelParallel

ROUNDS = 60
# Data by model ranks, and whether the weights are also split over the data axis.
JOBS = {2: [((1, 2), False), ((2, 1), True)], 4: [((2, 2), False), ((2, 2), True)]}
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_hidden_layers=4, **sizes))


def by_hand(shape, shards_data):
    model, (data, ranks) = llama(), shape
    # Without sharding, FSDP over an axis of one rank is torch's way to average the gradients of DTensors.
    sizes = (1, data, ranks) if shards_data else (data, 1, ranks)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("copies", "shards", "model"))
    for layer in model.model.layers if ranks > 1 else ():
        plan = {name: ColwiseParallel() for name in COLUMNS} | {name: RowwiseParallel() for name in ROWS}
        parallelize_module(layer, mesh["model"], plan)
    for part in (*model.model.layers, model) if data > 1 else ():
        fully_shard(part, mesh=mesh["shards"] if shards_data else mesh["copies", "shards"])
    return model, torch.optim.AdamW(model.parameters()), torch.Tensor.backward


def by_rules(shape, shards_data):
    model, data = llama(), "data" if shards_data else None
    layouts = LayoutMap(DeviceMesh(shape, ["data", "model"]))
    layouts[rf"({'|'.join(COLUMNS)})\.weight"] = ("model", data)
    layouts[rf"({'|'.join(COLUMNS)})/output"] = (None, "model")
    layouts[rf"({'|'.join(ROWS)})\.weight"] = (data, "model")
    if shards_data:
        layouts["embed_tokens|lm_head"] = ("data", None)
        layouts[r"norm\.weight"] = ("data",)
    return under(ModelParallel(layout_map=layouts), model)


def under(strategy, model):
    lite = Lite("cpu", strategy, torch.distributed.get_world_size(), release="2")
    lite.launch()
    return *lite.setup(model, torch.optim.AdamW(model.parameters())), lite.backward


def step(way, tokens):
    model, optimizer, backward = way
    optimizer.zero_grad()
    backward(loss := model(tokens, labels=tokens).loss)
    optimizer.step()
    return loss.item()


def seconds(way, tokens):
    torch.distributed.barrier()
    start = time.perf_counter()
    step(way, tokens)
    torch.distributed.barrier()
    return time.perf_counter() - start


def collectives(way, tokens):
    groups = [group for group in torch.distributed.distributed_c10d._world.pg_map if group.size() > 1]
    before = sum(group._get_sequence_number_for_group() for group in groups)
    step(way, tokens)
    return sum(group._get_sequence_number_for_group() for group in groups) - before


def row(shape, shards_data):
    ways = by_rules(shape, shards_data), by_hand(shape, shards_data)
    shard = torch.distributed.get_rank() // shape[1]
    tokens = torch.randint(512, (4, 64), generator=torch.Generator().manual_seed(shard))
    for _ in range(3):
        torch.testing.assert_close(*(step(way, tokens) for way in ways), rtol=1e-4, atol=0)
    times = [[seconds(way, tokens) for way in ways[:: 1 - 2 * (n % 2)]][:: 1 - 2 * (n % 2)] for n in range(ROUNDS)]
    low, median, high = statistics.quantiles(ours / theirs for ours, theirs in times)
    ours, theirs = (collectives(way, tokens) for way in ways)
    mesh = f"{shape[0]}x{shape[1]}{', sharded over data' * shards_data}"
    return f"| {mesh} | {median:.2f} ({low:.2f} to {high:.2f}) | {ours} | {theirs} |"


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((f"field{index}", ctypes.c_size_t) for index in range(10))


class PeakMemory(TorchDispatchMode):
    """Notes after each operator how many bytes glibc has handed out. torch's profiler misses what gloo frees."""

    read, peak = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None))), 0

    @classmethod
    def count_bytes(cls):
        info = cls.read()
        return info.field4 + info.field7  # In mapped blocks, and in the heaps.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.peak = max(self.peak, self.count_bytes())
        return result


def peak_bytes(make, tokens, kept):
    """The most memory that a new model, its optimizer and a step take on this rank. `kept` keeps the model alive."""
    gc.collect()
    before, peaks = PeakMemory.count_bytes(), []
    kept.append(make())
    for _ in range(10):
        gc.collect()
        with PeakMemory() as memory:
            step(kept[-1], tokens)
        peaks.append(memory.peak - before)
    return statistics.median(peaks[1:])


def fully_sharded_rows():
    count, layer = torch.distributed.get_world_size(), type(llama().model.layers[0])
    makers = {
        "`FullyShard`": lambda: under(FullyShard(), llama()),
        "`fully_shard` by hand": lambda: by_hand((count, 1), shards_data=True),
        "Fabric's FSDP": lambda: under(FSDPStrategy(auto_wrap_policy={layer}), llama()),
    }
    ways, kept = {name: make() for name, make in makers.items()}, []
    tokens = torch.randint(512, (4, 64), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    for _ in range(4):
        with PeakMemory():  # What the first use imports and caches is then not counted.
            first, *others = (step(way, tokens) for way in ways.values())
        torch.testing.assert_close(others, [first] * 2, rtol=1e-4, atol=0)
    times = in_turns({name: partial(seconds, way, tokens) for name, way in ways.items()}, 2 * ROUNDS)
    fastest = min(list(times.values())[1:], key=statistics.median)
    counts = {name: collectives(way, tokens) for name, way in ways.items()}
    for name, make in makers.items():
        cells = count, name, ratio(times[name], fastest), counts[name], peak_bytes(make, tokens, kept) / 2**20
        yield "| {} | {} | {} | {} | {:.1f} |".format(*cells)


class Rows(Lite, release="2"):
    def run(self, table):
        torch.set_num_threads(1)
        for line in (row(*job) for job in JOBS[self.world_size]) if table == "meshes" else fully_sharded_rows():
            self.print(line, flush=True)


TABLES = {
    "meshes": ("Mesh", "Step, over by hand", "Collectives", "By hand"),
    "fully_sharded": ("Processes", "Way", "Step, over the faster peer", "Collectives", "Peak MiB"),
}

if __name__ == "__main__" and sys.argv[1:]:
    Rows("cpu", "ddp", int(sys.argv[2])).run(sys.argv[1])
elif __name__ == "__main__":
    for name, columns in TABLES.items():
        heading(*columns)
        for processes in JOBS:
            subprocess.run([sys.executable, __file__, name, str(processes)], check=True)
        print(flush=True)
