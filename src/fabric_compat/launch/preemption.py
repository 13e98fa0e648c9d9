"""Notice the signal with which a scheduler announces the end of a job, and agree on it across ranks."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import FrameType
from typing import TYPE_CHECKING

from fabric_compat.comm.peers import find_all_ranks
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.utils import patches

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# The iterators whose constructors start a loader's workers.
_WORKER_STARTERS = (
    ("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"),
    ("torchdata.stateful_dataloader.stateful_dataloader", "_StatefulMultiProcessingDataLoaderIter"),
)


class Preemption:
    """Notices SIGTERM and SIGUSR1. The program's earlier handlers are still called."""

    # Outside the main thread, what the pipe of `_listen_from_thread` had received before this object existed.
    _earlier_bytes: int | None = None
    # The process that listens.
    _pid: int | None = None

    def __init__(self) -> None:
        self._was_signalled = False
        self.listen()

    def listen(self) -> None:
        """Start to listen in this process, which may be a rank that has got this object from its parent."""
        if self._pid == os.getpid():
            return
        self._pid, self._earlier_bytes = os.getpid(), None
        _stop_listening_in_forks()
        _shield_loader_workers()
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                int(number): patches.PREEMPTION.set_signal_handler(number, self._on_signal) for number in _SIGNALS
            }
        else:
            self._earlier_bytes = _listen_from_thread().count_bytes()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_signalled = True
        if callable(previous := self._previous_handlers[number]) and not _is_supervisors(previous):
            previous(number, frame)

    def has_reached_any_rank(self) -> bool:
        self.listen()
        if self._earlier_bytes is not None and _listen_from_thread().count_bytes() > self._earlier_bytes:
            self._was_signalled = True
        call = "`Checkpoint.save_if_preempted`"
        return find_all_ranks().sum_on_host(int(self._was_signalled), call, because="any may have been signalled") > 0


def _is_supervisors(handler: object) -> bool:
    """Return whether the handler is the supervisor's, which would end the job before it saves."""
    return isinstance(getattr(handler, "__self__", None), SignalTap)


class _SignalPipe:
    """A pipe that receives some bytes at each signal.

    torch-xla runs a program outside the main thread, where Python allows no signal handler. `faulthandler` installs
    one from any thread. It writes a stack to a file, and only the fact that it wrote is used.
    """

    def __init__(self) -> None:
        self._read, write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(write, False)
        self._count = 0
        for number in _SIGNALS:
            previous = signal.getsignal(number)
            faulthandler.register(number, write, False, chain=callable(previous) and not _is_supervisors(previous))
            patches.PREEMPTION.record(partial(faulthandler.unregister, number))

    def count_bytes(self) -> int:
        with _pipe_lock, suppress(BlockingIOError):
            self._count += len(os.read(self._read, 2**16))
        return self._count


# By process id. Two TPU cores may be threads of one process, and then share the pipe.
_pipes: dict[int, _SignalPipe] = {}
_pipe_lock = threading.Lock()


def _listen_from_thread() -> _SignalPipe:
    with _pipe_lock:
        if os.getpid() not in _pipes:
            _pipes[os.getpid()] = _SignalPipe()
        return _pipes[os.getpid()]


@cache
def _stop_listening_in_forks() -> None:
    """Give a forked child the handlers from before ours, so that `terminate()` ends it, as a `Pool` expects.

    The signals are blocked until then, because Python forgets one that arrives right after the fork.
    """
    masks = threading.local()

    def block() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def reset_handlers() -> None:
        for number in _SIGNALS:
            if os.getppid() in _pipes:
                faulthandler.unregister(number)
            handler = current = signal.getsignal(number)
            while isinstance(owner := getattr(handler, "__self__", None), Preemption):
                handler = owner._previous_handlers[number]
            if handler is not current:
                signal.signal(number, signal.SIG_DFL if handler is None or _is_supervisors(handler) else handler)
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset_handlers)


def _shield_loader_workers() -> None:
    """Make the workers of every loader outlast the signals, from its next iteration on.

    A scheduler signals every process of a job, and torch fails the rank when a worker dies of that signal.
    """
    for module, name in _WORKER_STARTERS if hasattr(signal, "sigwaitinfo") else ():
        cls = getattr(sys.modules.get(module), name, None)
        if cls is not None and not hasattr(cls.__init__, "shields_workers"):
            patches.PREEMPTION.set_attribute(cls, "__init__", _start_shielded(cls.__init__))


def _start_shielded(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def start_workers(iterator: object, loader: DataLoader[object], *args: object, **kwargs: object) -> None:
        own, before = loader.worker_init_fn, signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        loader.worker_init_fn = partial(_start_worker, own)
        try:
            start(iterator, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = own
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    vars(start_workers)["shields_workers"] = True
    return start_workers


def _start_worker(initialise: Callable[[int], object] | None, worker: int) -> None:
    """Make this worker exit on a SIGTERM from its own rank, and ignore the scheduler's signals."""

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            if (received.si_signo, received.si_pid) == (signal.SIGTERM, rank):
                os._exit(0)

    rank = getattr(multiprocessing.parent_process(), "pid", None)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=listen, name="fabric-compat-signals", daemon=True).start()
    if initialise is not None:
        initialise(worker)
