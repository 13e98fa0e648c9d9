"""Supervise `ddp_spawn` and `ddp_fork`, where every rank is a new process and the script only waits for them."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import torch.multiprocessing
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from fabric_compat.comm.abort import last_line
from fabric_compat.launch.supervisor.child_processes import Child, ChildProcesses
from fabric_compat.launch.supervisor.rank import ChildRank, Parent
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)
from fabric_compat.utils.exiting import exit_now


def run_ranks(function: Callable[[int], None], ranks: range, start_method: str, status: StatusDirectory) -> None:
    """Call `function(local rank)` in a new process for each of `ranks`. If one fails, end all and raise its cause."""
    name = f"the parent of rank {ranks[0]}" + (f" to rank {ranks[-1]}" if len(ranks) > 1 else "")
    parent = Parent(os.getpid(), name, is_direct=start_method != "forkserver")
    processes = ChildProcesses(status)
    context = torch.multiprocessing.get_context(start_method)
    signals, done = SignalTap(), threading.Event()
    listener = threading.Thread(target=_listen, args=(signals, processes, parent, done), daemon=True)
    try:
        for index, rank in enumerate(ranks):
            process = context.Process(target=_run_rank, args=(function, index, processes.status, rank, parent))  # type: ignore[attr-defined]
            process.start()
            processes.children.append(Child(rank, process.pid, partial(attrgetter("exitcode"), process)))
        listener.start()  # Only now, because a process with threads should not fork.
        _wait(processes)
    except KeyboardInterrupt:
        _pass_on_interrupt(processes)
        raise KeyboardInterrupt(last_line(f"{name} was interrupted by SIGINT")) from None
    finally:
        done.set()
        if listener.is_alive():
            listener.join()
        signals.close()
        # The program's SIGTERM handler is exiting, so give the ranks' handlers time to finish too.
        while processes.was_told_to_terminate and processes.list_living() and not processes.has_failed():
            time.sleep(POLL_SECONDS)
        processes.end()


def _run_rank(function: Callable[[int], None], index: int, status: StatusDirectory, rank: int, parent: Parent) -> None:
    this_rank = ChildRank(status, rank, parent)
    try:
        function(index)
        status.post_finish(rank)
    except BaseException as error:
        this_rank.record_failure(error, is_final=True)
        this_rank.check_parent()
        # The parent prints the traceback, and only the first, unless a full disk has kept it from the parent.
        lost = status.failure(rank) if f"failure-{rank}" in status.unwritten and os.path.isdir(status.folder) else None
        this_rank.set_exit_status(
            error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1,
            lambda: None if lost is None or lost.is_secondary else lost.traceback,
        )
    this_rank.exit_if_ended()


def _listen(signals: SignalTap, processes: ChildProcesses, parent: Parent, done: threading.Event) -> None:
    is_last_look = False
    while not is_last_look:
        is_last_look = done.is_set()
        if signal.SIGTERM not in signals.wait(0 if is_last_look else POLL_SECONDS):
            continue
        if signals.program_handles_term or processes.handles_term():
            processes.forward_term()
            signals.forget_term()
        else:
            processes.end()
            processes.status.close()
            exit_now(128 + signal.SIGTERM, last_line(f"{parent.name} received SIGTERM"))


def _wait(processes: ChildProcesses) -> None:
    while processes.list_living() and not processes.has_failed():
        time.sleep(POLL_SECONDS / 2)
    if processes.has_failed() or any(processes.poll_exit_codes().values()):
        raise _make_spawn_error(processes.find_first_cause(), processes)


def _make_spawn_error(cause: Failure, processes: ChildProcesses) -> Exception:
    """Return the error type that `torch.multiprocessing.spawn` would raise, since programs catch those."""
    index, child = next((index, child) for index, child in enumerate(processes.children) if child.rank == cause.rank)
    if (cause.traceback or not cause.is_printed) and not cause.what.startswith("exited"):
        return ProcessRaisedException(f"\n\nIn rank {cause.rank}:\n{cause.traceback}\n{cause}", index, child.pid)
    return ProcessExitedException(
        f"\n{cause}", index, child.pid, processes.poll_exit_codes()[cause.rank] or cause.exit_code
    )


def _pass_on_interrupt(processes: ChildProcesses) -> None:
    """Send SIGINT to the ranks that have not just received it.

    A terminal signals all processes, and `kill` only one.
    """
    since = time.time() - ANSWER_SECONDS
    time.sleep(2 * POLL_SECONDS)
    processes.send(signal.SIGINT, lambda child: not processes.status.has_answered(child.rank, since))
    processes.end(since=since, number=None)
