"""Spellings of a program written for GPUs. Run it with `--accelerator cpu`; it prints the error of each, or null."""

import io
import json
import pickle
import traceback
import warnings
import zipfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.lite import LightningLite
from torch.utils.checkpoint import checkpoint

X = torch.ones(2)
CUDA = torch.device("cuda", 1)


def save_as_on_a_gpu():
    """Return a file whose tensor is tagged `cuda:0`, as one saved from a GPU is."""
    saved, tagged = io.BytesIO(), io.BytesIO()
    torch.save(X, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tagged, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert b"cuda:0" in tagged.getvalue()
    return io.BytesIO(tagged.getvalue())


def make_like(x):
    return x + torch.ones(2, device=x.device) + torch.zeros_like(x).to(x.device)


def make_on_cuda(x):
    return x.to("cuda") + torch.ones(2, device="cuda")


def multiply_under(*blocks):
    if not blocks:
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
    with blocks[0]:
        return multiply_under(*blocks[1:])


def recompute_under_cpu_autocast():
    layer = torch.nn.Linear(2, 2)
    with torch.autocast("cpu"):
        output = checkpoint(layer, X.clone().requires_grad_(), use_reentrant=False)
    output.sum().backward()
    return output.dtype is torch.bfloat16


def build_on_meta():
    with torch.device("meta"):
        return torch.nn.Linear(1, 1).weight.is_meta


def use_streams_and_events():
    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream):
        X.record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    return start.elapsed_time(end) > 0


def restore_random_state():
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    return torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all()) is None


def ask_as_torch():
    """torch and Lightning choose their paths by the real module."""
    return eval("torch.cuda.Event", {"__name__": "torch.library", "torch": torch}) is torch.cuda.streams.Event


class Program(LightningLite):
    def run(self):
        model = self.setup(torch.nn.Linear(2, 1)).to("cuda").cuda()
        self._precision_plugin.scaler.scale(model(X).sum()).backward()
        return model.device.type == "cpu" and self._precision_plugin.precision == 32


ON_THE_CPU = {
    "tensor.to": lambda: X.to("cuda:0", non_blocking=True),
    "tensor.to with a keyword": lambda: X.to(device=CUDA, dtype=torch.float64),
    "tensor.to with a rank": lambda: X.to(0),
    "tensor.type": lambda: X.type("torch.cuda.LongTensor"),
    "tensor.type with a class": lambda: X.type(torch.cuda.FloatTensor),
    "tensor.new_zeros": lambda: X.new_zeros(2, device="cuda"),
    "pin_memory": lambda: torch.ones(1, pin_memory=True).pin_memory(),
    "factory": lambda: torch.arange(3, device=CUDA),
    "torch.tensor": lambda: torch.tensor([1.0], device=0),
    "randn_like": lambda: torch.randn_like(X, device="cuda"),
    "normal": lambda: torch.normal(0, 1, (2,), device="cuda"),
    "cuda.FloatTensor": lambda: torch.cuda.FloatTensor([1.0]),
    "layer": lambda: torch.nn.Linear(1, 1, device="cuda").weight,
    "module.to": lambda: torch.nn.Linear(1, 1).to(CUDA).weight,
    "a lazy module": lambda: torch.nn.LazyLinear(1).to("cpu").to(CUDA)(X),
    "LightningModule.to": lambda: pl.LightningModule().to("cuda"),
    "a file from a GPU": lambda: torch.load(save_as_on_a_gpu()),
    "map_location": lambda: torch.load(save_as_on_a_gpu(), map_location=CUDA),
    "map_location as a dictionary": lambda: torch.load(save_as_on_a_gpu(), {"cuda:0": "cuda:1"}),
    "map_location as a function": lambda: torch.load(save_as_on_a_gpu(), lambda storage, _: storage.cuda(0)),
    "TorchScript": lambda: torch.jit.script(make_like)(X),
    "torch.compile": lambda: torch.compile(make_on_cuda, fullgraph=True, backend="aot_eager")(X),
}
TRUE = {
    "autocast in float16 is off": lambda: multiply_under(torch.cuda.amp.autocast()) is torch.float32,
    "autocast in bfloat16 is the CPU's": lambda: (
        multiply_under(torch.autocast("cuda", torch.bfloat16)) is torch.bfloat16
    ),
    "autocast can be left": lambda: (
        multiply_under(torch.autocast("cpu"), torch.cuda.amp.autocast(False)) is torch.float32
    ),
    "activation checkpointing": recompute_under_cpu_autocast,
    "other devices stay": lambda: X.to("meta").is_meta and X.to(torch.int8).dtype is torch.int8 and build_on_meta(),
    "factories pickle": lambda: pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros,
    "streams and events": use_streams_and_events,
    "random state": restore_random_state,
    "memory": lambda: torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties(0).total_memory == 0,
    "devices": lambda: (
        [torch.cuda.set_device(0), torch.cuda.synchronize(), torch.cuda.current_device()] == [None, None, 0]
    ),
    "no GPU is pretended": lambda: not torch.cuda.is_available() and torch.cuda.device_count() == 0,
    "torch sees its own": ask_as_torch,
    "precision 16": lambda: Program(gpus=1, precision=16).run(),
}

errors = {}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name, spelling in {**ON_THE_CPU, **TRUE}.items():
        try:
            result = spelling()
            assert result.device.type == "cpu" if name in ON_THE_CPU else result is True, result
            errors[name] = None
        except Exception:
            errors[name] = traceback.format_exc()
ours = [[warning.filename, str(warning.message)] for warning in caught if str(warning.message).startswith("FC")]
print("RESULT", json.dumps({"errors": errors, "warnings": ours}))
