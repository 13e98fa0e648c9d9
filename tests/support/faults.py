"""Striking a job of two ranks, and seeing what is left of it. The tests and the benchmark share this."""

import os
import signal
import sys
import time
from dataclasses import dataclass

from support import COMMAND, PROGRAMS, Job, wait_until

STRATEGIES = ("ddp", "ddp_spawn", "ddp_fork")
PEERS = ("collective", "busy")
EVENTS = ("raise 0", "raise 1", "kill 0", "kill 1", "term", "ctrl-c")


@dataclass(frozen=True)
class Aftermath:
    # Until the last process was gone, or `None` if one outlived the wait.
    seconds: float | None
    code: int | None
    stderr: str

    @property
    def last_line(self):
        return self.stderr.strip().rpartition("\n")[2]


def strike(folder, strategy, event, peer, *, stock=False, patience=30):
    # A signal to the parent finds rank 0, which under `ddp` is the parent, in the peer's place.
    action, _, victim = event.partition(" ")
    program = [PROGRAMS / "faults.py", strategy, victim or 1, peer]
    command = [sys.executable, *program, "stock"] if stock else [*COMMAND, "run", *program]
    with Job(command, folder, {"TESTS_QUICK_EXIT": None, "TMPDIR": str(folder)}) as job:
        job.wait_for(lambda: len(list(folder.glob("rank?.pid"))) == 2)
        time.sleep(0.3)  # For the peer to get from its file into the collective.
        start = time.monotonic()
        _deliver(job, folder, action, victim)
        is_gone = wait_until(lambda: not job.survivors(), patience)
        seconds = time.monotonic() - start
        return Aftermath(seconds, job.finish().code, job.stderr) if is_gone else Aftermath(None, None, job.stderr)


def _deliver(job, folder, action, victim):
    if action == "kill":
        os.kill(int((folder / f"rank{victim}.pid").read_text()), signal.SIGKILL)
    elif action == "ctrl-c":
        os.killpg(job.process.pid, signal.SIGINT)
    elif action in ("term", "int", "kill-parent"):
        job.process.send_signal({"term": signal.SIGTERM, "int": signal.SIGINT, "kill-parent": signal.SIGKILL}[action])
    else:
        (folder / "draft").write_text(action)
        (folder / "draft").rename(folder / "order")
