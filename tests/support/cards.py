"""The cards that the GPU tests use: the machine's own under a CUDA build of torch, and otherwise simulated ones."""

import contextlib
import os
import warnings
from importlib.util import find_spec

import pytest
import torch

IS_SIMULATED = torch.version.cuda is None
if IS_SIMULATED:
    COUNT = int(os.environ.get("FAKE_CUDA", 2)) if find_spec("fake_cuda_core") else 0
else:
    COUNT = min(torch.cuda.device_count(), 2)

ENVIRONMENT = {
    "ENGINE_ACCELERATOR": "gpu",
    "NCCL_SOCKET_IFNAME": "lo",
    "NVIDIA_TF32_OVERRIDE": "0",
    **({"FAKE_CUDA": str(COUNT), "FAKE_NCCL_ASYNC": "1"} if IS_SIMULATED else {}),
}
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
ONE_CARD, ALL_CARDS = ({**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ",".join(_VISIBLE[:count])} for count in (1, COUNT))

two_cards = pytest.mark.skipif(COUNT < 2, reason="needs two cards")
needs_deepspeed = [pytest.mark.deepspeed, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]


def require_cards():
    """Skip the test if there is no card. With REQUIRE_GPU_TESTS set, which `.ci/run` does, fail it instead."""
    is_required = "REQUIRE_GPU_TESTS" in os.environ
    if (2 if is_required else 1) > COUNT:
        reason = (
            "the simulated GPU is not built; `make test` builds it"
            if IS_SIMULATED
            else "this CUDA build of torch finds too few cards"
        )
        (pytest.fail if is_required else pytest.skip)(reason)


@contextlib.contextmanager
def count_host_syncs():
    """Yield a list that afterwards holds how often the block has made the host wait for the card."""
    found = []
    if IS_SIMULATED:
        before = torch.cuda.host_syncs()
        yield found
        found.append(torch.cuda.host_syncs() - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found.append(sum("called a synchronizing" in str(warning.message) for warning in caught))


def measure_peak_bytes(action):
    """Return the most memory that `action()` takes on the card, beyond what was in use before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before
