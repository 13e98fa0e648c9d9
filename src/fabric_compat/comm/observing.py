"""See, from another thread, whether this rank is blocked in communication and in which collectives.

The collectives come from torch's flight recorder, which lists the latest 2,000 of them. The training step itself pays
nothing for this.
"""

from __future__ import annotations

import linecache
import math
import os
import re
import sys
import threading
import time
import traceback
from types import FrameType

import torch
import torch.distributed as dist

from fabric_compat.comm.deadlock import Collective, Transfer, Wait
from fabric_compat.internals.torch_distributed import dump_flight_recorder, list_group_ranks
from fabric_compat.utils import patches
from fabric_compat.utils.devices import find_own_gpu
from fabric_compat.utils.types import Json

_C10D = "torch.distributed.distributed_c10d"
# The modules in which a thread waits for a collective without using the CPU.
_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "torch._ops", "deepspeed")
_KINDS = re.compile("barrier|all_reduce|all_gather|reduce_scatter|broadcast")
_IDLE_CPU_SECONDS = 0.01

# torch 2.9 records nothing by default, and reads the variable once, before the first collective.
if torch.__version__ < "2.10" and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
    patches.FLIGHT_RECORDER.set_default(os.environ, "TORCH_FR_BUFFER_SIZE", "2000")


def _list_backends() -> list[str]:
    return ["gloo", "nccl"] if torch.cuda.is_initialized() else ["gloo"]  # type: ignore[no-untyped-call]


def read_collectives() -> tuple[tuple[Collective, ...] | None, dict[str, int] | None]:
    """Return the oldest unfinished collective of each group, and the number of the last one begun in each.

    The first is `None` if an NCCL transfer is unfinished too, and the second if torch records nothing.
    """
    groups, unfinished, begun = list_group_ranks(), dict[str, Collective](), dict[str, int]()
    transferring = set[str]()
    for backend in _list_backends():
        for entry in dump_flight_recorder(backend, with_entries=True).get("entries", ()):
            if (name := entry["process_group"][0]) not in groups:
                continue
            group, number = f"{backend}/{name}", entry["collective_seq_id"]
            is_finished = entry["retired"] or entry.get("state") == "completed"
            # NCCL never marks the members of a batch as finished, and a new group takes the name of a destroyed one.
            if (is_finished and backend == "nccl") or (not entry["is_p2p"] and number < begun.get(group, 0)):
                unfinished.pop(group, None)
                transferring.discard(group)
            if not entry["is_p2p"]:
                begun[group] = number
            if not is_finished and entry["is_p2p"]:
                transferring.add(group)
            elif not is_finished and group not in unfinished:
                unfinished[group] = _make_collective(group, groups[name], entry)
    is_recording = bool(begun) or os.environ.get("TORCH_FR_BUFFER_SIZE") != "0"
    return None if transferring else tuple(unfinished.values()), begun if is_recording else None


def _make_collective(group: str, ranks: tuple[int, ...], entry: Json) -> Collective:
    name = entry["profiling_name"].partition(":")[2]
    kind = "barrier" if "barrier" in name else (found := _KINDS.search(name)) and found[0]
    sizes = [sum(map(math.prod, entry[key])) for key in ("input_sizes", "output_sizes")]
    has_one_size = kind not in (None, "barrier") and "sparse" not in name
    members = range(len(ranks)) if len(ranks) == dist.get_world_size() else ranks
    return Collective(group, members, entry["collective_seq_id"], kind or name, max(sizes) if has_one_size else None)


def is_gpu_waiting_for_ranks() -> bool:
    """Return whether NCCL has unfinished work, and the GPU has not got through its own."""
    if "nccl" not in _list_backends():
        return False
    groups = dump_flight_recorder("nccl", with_entries=False).get("pg_status", {}).values()
    is_unfinished = any(group["last_enqueued_collective"] != group["last_completed_collective"] for group in groups)
    return is_unfinished and not torch.cuda.default_stream(find_own_gpu()).query()


class ThreadObserver:
    """Watches the thread that creates it. Another thread calls `find_stall` at regular intervals."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread) if hasattr(time, "pthread_getcpuclockid") else None
        self._cpu_seconds = 0.0
        self._position: object = None
        self._progress: object = None
        # Set while the thread polls for the GPU, which then counts as being blocked.
        self.is_polling_gpu = False

    def find_stall(self) -> object | None:
        """Return `None` if the thread is running, and otherwise a value that stays equal while it stays blocked."""
        if (frame := sys._current_frames().get(self._thread)) is None:
            return None
        is_idle, position = self._has_been_idle(), self.is_polling_gpu or (id(frame), frame.f_lasti)
        has_moved, self._position = position != self._position, position
        before, self._progress = self._progress, None
        if has_moved or not self._is_blocked(frame, is_idle):
            return None
        self._progress = [dump_flight_recorder(backend, with_entries=False) for backend in _list_backends()]
        return (position, self._progress) if self._progress == before else None

    def _has_been_idle(self) -> bool:
        before, self._cpu_seconds = self._cpu_seconds, 0.0 if self._clock is None else time.clock_gettime(self._clock)
        return self._cpu_seconds - before < _IDLE_CPU_SECONDS

    def _is_blocked(self, frame: FrameType, is_idle: bool) -> bool:
        """Return whether the thread waits for other ranks. With `async_op=True` it may be doing something else."""
        module = frame.f_globals.get("__name__", "")
        if module == _C10D or (is_idle and (module.startswith(_WAITING_MODULES) or _is_in_wait_method(frame))):
            return True
        # Under NCCL a collective returns at once, and the thread then blocks wherever it next needs a GPU's value.
        may_be_syncing = not _is_in_standard_library(frame) and "sleep(" not in _read_line(frame)
        return (self.is_polling_gpu or may_be_syncing) and is_gpu_waiting_for_ranks()

    def list_waits(self, collectives: tuple[Collective, ...] | None) -> tuple[Wait, ...]:
        """Return what the blocked thread waits for, or nothing if that is unknown."""
        if (frame := sys._current_frames().get(self._thread)) is None or collectives is None:
            return ()
        name, rank = frame.f_code.co_name, dist.get_rank()
        others = tuple(other for other in range(dist.get_world_size()) if other != rank)
        if frame.f_globals.get("__name__") == _C10D and name in ("send", "recv", "monitored_barrier"):
            peer = frame.f_locals.get("dst" if name == "send" else "src")
            return (Transfer(name, (peer,) if isinstance(peer, int) else others),)
        return collectives or ((Transfer("wait", others),) if _is_waiting_for_work(frame) else ())

    def may_other_thread_communicate(self) -> bool:
        """Return whether another thread runs the program's code, and so could still begin a collective."""
        frames = sys._current_frames()
        others = (thread for thread in threading.enumerate() if thread.ident != self._thread)
        return any(_may_communicate(thread, frames.get(thread.ident or 0)) for thread in others)


def _may_communicate(thread: threading.Thread, innermost: FrameType | None) -> bool:
    """Leave out idle workers of a pool, our own threads, and the daemon threads of libraries, such as tqdm's."""
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        module = frame.f_globals.get("__name__", "")
        if _is_in_standard_library(frame) or module.startswith("fabric_compat."):
            continue
        is_library = "-packages" in frame.f_code.co_filename and not module.startswith(_WAITING_MODULES)
        if not (is_library and thread.daemon):
            return True
    return isinstance(thread, threading.Timer)


def _read_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _is_in_standard_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names


def _is_in_wait_method(frame: FrameType) -> bool:
    """Return whether the frame is calling a native `wait`, as torch's `Work` has. Python's own have frames."""
    return not _is_in_standard_library(frame) and re.search(r"(?<!\bos)\.wait\(", _read_line(frame)) is not None


def _is_waiting_for_work(frame: FrameType) -> bool:
    """Return whether the frame calls `wait` on a variable that holds what `isend`, `irecv` or a collective returned."""
    found = re.search(r"(?<![.\w])(\w+)\.wait\(", _read_line(frame))
    return found is not None and isinstance(frame.f_locals.get(found[1]), dist.Work)
