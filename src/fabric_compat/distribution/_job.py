"""Join the processes of a job, and name them as devices."""

from __future__ import annotations

import os
import sys

from fabric_compat.distribution import _backend

_PREFIX = "KERAS_DISTRIBUTION_"


def initialize(
    job_addresses: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Join processes that were started by hand. A `Lite` that is made afterwards uses them and starts none.

    A missing argument is read from `KERAS_DISTRIBUTION_JOB_ADDRESSES`, `_NUM_PROCESSES` or `_PROCESS_ID`. If all three
    are missing, the processes are those of `torchrun` or `srun`, or else this one alone.

    Args:
        job_addresses: `host:port` of the main process, or one such address for each process, separated by commas.
        num_processes: The number of processes in the job.
        process_id: The rank of this process, from 0.

    Raises:
        ValueError: If only some of the three are given, or they contradict each other.
    """
    _backend.initialize(
        os.environ.get(f"{_PREFIX}JOB_ADDRESSES") if job_addresses is None else job_addresses,
        _read_number(f"{_PREFIX}NUM_PROCESSES") if num_processes is None else num_processes,
        _read_number(f"{_PREFIX}PROCESS_ID") if process_id is None else process_id,
    )


def _read_number(variable: str) -> int | None:
    text = os.environ.get(variable)
    if text is not None and not text.strip().isdecimal():
        raise ValueError(f"{variable}={text!r} is not a whole number.")
    return None if text is None else int(text)


def list_devices(device_type: str | None = None) -> list[str]:
    """Return a name for each rank of the job, such as `"gpu:3"`. Before the ranks have joined, list this machine's
    devices.

    Args:
        device_type: `"cpu"` or `"gpu"`. The default is `"gpu"` if the machine has one.
    """
    kind = None if device_type is None else device_type.lower().replace("cuda", "gpu")
    if kind not in (None, "cpu", "gpu"):
        raise ValueError(f'device_type={device_type!r} cannot be part of a mesh. Pass "cpu" or "gpu".')
    return _backend.list_devices(kind)


def name_devices(count: int) -> list[str]:
    has_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.device_count() > 0
    return [f"{'gpu' if has_gpu else 'cpu'}:{rank}" for rank in range(count)]


def get_rank_and_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    return (dist.get_rank(), dist.get_world_size()) if dist is not None and dist.is_initialized() else (0, 1)
