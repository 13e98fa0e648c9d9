"""Make `torch.distributed` build the simulator's backend for "nccl", and dump its flight recorder."""

import pickle
from datetime import timedelta
from types import SimpleNamespace

import fake_cuda_core as core
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

Backend = torch._C._distributed_c10d.Backend


class BackendFactory(type):
    """Lets the C++ backend pass for an instance of `ProcessGroupNCCL`. Python sees it as a plain `Backend`."""

    def __call__(cls, store, rank, size, options):
        return core.make_nccl(dist.ProcessGroupGloo(store, rank, size, options._timeout), store, options._timeout)

    def __instancecheck__(cls, value):
        return type(value) is Backend


class ProcessGroupNCCL(metaclass=BackendFactory):
    Options = SimpleNamespace


def dump_trace(includeCollectives=True, includeStackTraces=True, onlyActive=False):
    """Return the fields of NCCL's dump that say which collectives were begun and which have finished."""
    entries, status = [], {}
    for record in core.list_records():
        group = status.setdefault(record.group, {"last_enqueued_collective": -1, "last_completed_collective": -1})
        is_retired = record.is_retired
        if not record.is_p2p:
            group["last_enqueued_collective"] = record.number
            group["last_completed_collective"] = record.number if is_retired else group["last_completed_collective"]
        if includeCollectives and not (onlyActive and is_retired):
            entries.append(
                {
                    "process_group": (record.group, "undefined"),
                    "collective_seq_id": record.number,
                    "profiling_name": f"nccl:{record.name}",
                    "is_p2p": record.is_p2p,
                    "input_sizes": record.input_sizes,
                    "output_sizes": record.output_sizes,
                    "retired": is_retired,
                }
            )
    return pickle.dumps({"pg_status": status, **({"entries": entries} if includeCollectives else {})})


def install():
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    Backend.comm_split_count = lambda self: 0
    Backend.options = property(lambda self: SimpleNamespace(_timeout=core.get_timeout(self)))
    torch._C._distributed_c10d._dump_nccl_trace = dump_trace
    torch.cuda.nccl.version = lambda: (2, 27, 0)
