"""`ddp_spawn` and `ddp_fork`: every rank is a new process, and the script only waits for them."""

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

from fabric_compat.launch.supervisor.child_processes import Child, ChildProcesses
from fabric_compat.launch.supervisor.rank import ChildRank, Parent
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
    last_line,
)
from fabric_compat.utils.exiting import exit_now


def run_ranks(function: Callable[[int], None], ranks: range, start_method: str) -> None:
    """Call `function(local rank)` in a new process for each of `ranks`. If one fails, end all and raise its cause."""
    name = f"the parent of rank {ranks[0]}" + (f" to rank {ranks[-1]}" if len(ranks) > 1 else "")
    parent = Parent(os.getpid(), name, is_direct=start_method != "forkserver")
    family = ChildProcesses(StatusDirectory.create())
    context = torch.multiprocessing.get_context(start_method)
    signals, done = SignalTap(), threading.Event()
    listener = threading.Thread(target=_listen, args=(signals, family, parent, done), daemon=True)
    try:
        for index, rank in enumerate(ranks):
            process = context.Process(target=_be_rank, args=(function, index, family.ledger, rank, parent))  # type: ignore[attr-defined]
            process.start()
            family.children.append(Child(rank, process.pid, partial(attrgetter("exitcode"), process)))
        listener.start()  # Only now, because a process with threads should not fork.
        _wait(family)
    except KeyboardInterrupt:
        _pass_on_interrupt(family)
        raise KeyboardInterrupt(last_line(f"{name} was interrupted by SIGINT")) from None
    finally:
        done.set()
        if listener.is_alive():
            listener.join()
        signals.close()
        # The program's TERM handler is leaving, and the ranks' handlers get their time too.
        while family.was_told_to_terminate and family.living() and not family.has_failed():
            time.sleep(POLL_SECONDS)
        family.end()
        family.ledger.close()


def _be_rank(function: Callable[[int], None], index: int, ledger: StatusDirectory, rank: int, parent: Parent) -> None:
    this = ChildRank(ledger, rank, parent)
    try:
        function(index)
    except BaseException as error:
        this.note(error, is_final=True)
        this.look_for_parent()
        # The parent prints the traceback, and only the first.
        this.set_exit_status(
            error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1, lambda: None
        )
    this.leave_if_ended()


def _listen(signals: SignalTap, family: ChildProcesses, parent: Parent, done: threading.Event) -> None:
    is_last_look = False
    while not is_last_look:
        is_last_look = done.is_set()
        if signal.SIGTERM not in signals.wait(0 if is_last_look else POLL_SECONDS):
            continue
        if signals.program_handles_term or family.handles_term():
            family.forward_term()
            signals.forget_term()
        else:
            family.end()
            family.ledger.close()
            exit_now(128 + signal.SIGTERM, last_line(f"{parent.name} received SIGTERM"))


def _wait(family: ChildProcesses) -> None:
    while family.living() and not family.has_failed():
        time.sleep(POLL_SECONDS / 2)
    if family.has_failed() or any(family.exit_codes().values()):
        raise _error_for(family.first_cause(), family)


def _error_for(cause: Failure, family: ChildProcesses) -> Exception:
    """The types that torch's own spawning raises, since programs catch them."""
    index, child = next((index, each) for index, each in enumerate(family.children) if each.rank == cause.rank)
    if cause.traceback and not cause.what.startswith("exited"):
        return ProcessRaisedException(f"\n\nIn rank {cause.rank}:\n{cause.traceback}\n{cause}", index, child.pid)
    return ProcessExitedException(f"\n{cause}", index, child.pid, family.exit_codes()[cause.rank] or cause.exit_code)


def _pass_on_interrupt(family: ChildProcesses) -> None:
    """A terminal sends Ctrl-C to every process, and `kill` only to this one. Each rank should get it once."""
    since = time.time() - ANSWER_SECONDS
    time.sleep(2 * POLL_SECONDS)
    family.send(signal.SIGINT, lambda child: not family.ledger.has_answered(child.rank, since))
    family.end(since=since, number=None)
