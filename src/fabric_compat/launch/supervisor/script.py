"""`ddp`: the script itself is the first rank of its machine, and runs itself again for each of the others."""

from __future__ import annotations

import atexit
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from subprocess import Popen

import torch.distributed as dist

from fabric_compat.internals.torch_distributed import collectives_entered
from fabric_compat.launch.supervisor.child_processes import Child, ChildProcesses
from fabric_compat.launch.supervisor.rank import PARENT_FINISHED, ChildRank, Parent, ThisRank, is_in_collective
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)
from fabric_compat.utils.exiting import call_after_exit_handlers, print_to_stderr

_PARENT_VARIABLE = "FABRIC_COMPAT_PARENT"

_this_rank: ThisRank | None = None


def join_parent() -> None:
    """Begin the watch, if this script was started by `start_scripts`."""
    global _this_rank
    if (text := os.environ.pop(_PARENT_VARIABLE, None)) is not None:
        folder, pid, first = json.loads(text)
        _this_rank = ChildRank(
            StatusDirectory(folder), first + int(os.environ["LOCAL_RANK"]), Parent(pid, f"rank {first}")
        )
        _this_rank.hook_into_exit(_this_rank.look_for_parent)


def record_failures() -> AbstractContextManager[None]:
    return _this_rank.noting() if _this_rank is not None and _this_rank.is_this_process else nullcontext()


def start_scripts(start: Callable[[], Sequence[Popen[bytes]]], rank: int) -> None:
    """Call `start`, which starts the ranks that follow `rank`, and watch over them until this process ends."""
    global _this_rank
    ledger = StatusDirectory.create()
    os.environ[_PARENT_VARIABLE] = json.dumps([ledger.folder, os.getpid(), rank])
    try:
        processes = start()
    finally:
        del os.environ[_PARENT_VARIABLE]
    children = [Child(rank + index, each.pid, each.poll) for index, each in enumerate(processes, 1)]
    _this_rank = _FirstRank(ChildProcesses(ledger, [rank], children))


class _FirstRank(ThisRank):
    def __init__(self, family: ChildProcesses) -> None:
        super().__init__(family.ledger, family.own_ranks[0])
        self._family = family
        self._signals = SignalTap()
        self._deciding = threading.Lock()
        self._is_decided = False
        self._afterword: str | None = None
        self.listen()
        self.hook_into_exit(self._wait_for_children)
        call_after_exit_handlers(self._say_afterword)
        threading.Thread(target=self._watch, name="fabric-compat-watch", daemon=True).start()

    def _watch(self) -> None:
        while not self._is_decided:
            cause = self._cause_in(self._signals.wait(POLL_SECONDS))
            if self._end_if_failed(cause):
                self.end()

    def _cause_in(self, signals: set[int]) -> Failure | None:
        if signal.SIGTERM in signals:
            if not self._signals.program_handles_term:
                return Failure(self.rank, "received SIGTERM", 128 + signal.SIGTERM)
            self._family.forward_term()
        if signal.SIGINT in signals and signal.getsignal(signal.SIGINT) == self.on_interrupt:
            # The program may catch the KeyboardInterrupt. Step in only if it is not even raised.
            start = time.time()
            while not self.ledger.has_answered(self.rank, start - ANSWER_SECONDS):
                is_stuck = is_in_collective() or self._family.has_failed()
                if time.time() - start > (ANSWER_SECONDS if is_stuck else CLEANUP_SECONDS):
                    return Failure.of(self.rank, KeyboardInterrupt(), is_final=True)
                time.sleep(POLL_SECONDS)
        return None

    def _end_if_failed(self, cause: Failure | None = None) -> bool:
        with self._deciding:
            if self._is_decided or not (cause or self._family.has_failed()):
                return self._verdict is not None
            first = cause or self._family.first_cause()
            self.set_exit_status(first.exit_code, lambda: self._last_words(first))
            self._family.end()
            self._is_decided = True
            return True

    def _last_words(self, cause: Failure) -> str:
        self._family.send(signal.SIGKILL)
        self.ledger.close()
        # An echo was not printed when it was raised.
        return f"{cause.traceback if cause.is_secondary else ''}{cause}"

    @contextmanager
    def noting(self) -> Iterator[None]:
        # Again, to come before the exit handler in which Fabric destroys an NCCL group.
        atexit.unregister(self._post_finish)
        atexit.register(self._post_finish)
        with super().noting():
            yield

    def _post_finish(self) -> None:
        # A destroyed group has no count, and breaks the collectives of the other ranks by itself.
        if self.is_this_process and dist.is_initialized():
            self.ledger.post(PARENT_FINISHED, collectives_entered())

    def _wait_for_children(self) -> None:
        self._post_finish()
        while not self._end_if_failed():
            if not self._family.living() or self._end_after_caught_error():
                with self._deciding:
                    self._is_decided = not self._family.has_failed() or self._afterword is not None
                if self._is_decided:
                    return
            time.sleep(POLL_SECONDS / 5)

    def _end_after_caught_error(self) -> bool:
        """`run` failed here alone and the script caught that. Its exit code stands, but the others must not go on."""
        own = self.ledger.failure(self.rank)
        if own is None or own.is_secondary or self._family.was_told_to_terminate:
            return False
        others = [self.ledger.failure(child.rank) for child in self._family.living()]
        if all(others) or time.time() - own.time < ANSWER_SECONDS:
            return False
        with self._deciding:
            self._is_decided, self._afterword = True, str(own)
            self._family.end()
        return True

    def _say_afterword(self) -> None:
        if self.is_this_process and self._verdict is None:
            self.ledger.close()
            if self._afterword is not None:
                print_to_stderr(self._afterword)
