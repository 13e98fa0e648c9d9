"""Unit tests start no process, which keeps `make test-fast` fast. A test that tries to start one fails."""

import _posixsubprocess
import sys

import pytest

PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system", "os.exec"}


class ProcessGuard:
    """Python cannot remove an audit hook, so this one is switched on for the length of each unit test."""

    def __init__(self):
        self.is_on = False
        self.attempts = []

    def audit(self, event, arguments):
        if self.is_on and event in PROCESS_EVENTS:
            self.reject(event, arguments[:2])

    def reject(self, event, arguments):
        self.attempts.append(f"{event}{arguments}")
        pytest.fail(f"A unit test called {self.attempts[-1]}. Move it to tests/distributed or tests/e2e.")


GUARD = ProcessGuard()
sys.addaudithook(GUARD.audit)


@pytest.fixture(autouse=True)
def _forbid_processes():
    with pytest.MonkeyPatch.context() as patch:
        # The `spawn` method of multiprocessing calls this function, which raises no audit event.
        patch.setattr(_posixsubprocess, "fork_exec", lambda *arguments: GUARD.reject("fork_exec", arguments[:1]))
        GUARD.is_on, GUARD.attempts = True, []
        yield
        GUARD.is_on = False
    assert not GUARD.attempts, "the test tried to start a process, and the error was caught"
