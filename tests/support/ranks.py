"""Call a function on real ranks that stay alive between tests: `ranks(2).run(function, *args)`.

The function and its arguments are pickled, so it must be defined at the top level of a module. The ranks run
`programs/serve_calls.py` under `fabric-compat run`, and have joined a process group before the first call.
"""

import os
import pickle
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from fabric_compat.utils.atomic import replace_file
from support.processes import COMMAND, PROGRAMS, ROOT, Job, execute, wait_until

SERVER = [*COMMAND, "run", PROGRAMS / "serve_calls.py"]
IMPORT_FOLDERS = [ROOT / "tests", *(path.parent for path in (ROOT / "tests" / "distributed").rglob("test_*.py"))]
CALL_SECONDS = 300


def post(path, value):
    """Write a pickle that appears in one step."""
    with replace_file(path, durable=False) as file:
        pickle.dump(value, file)


class Ranks:
    """One launch. It starts at the first call, and again after a call has failed."""

    def __init__(self, count, env=None):
        self.count, self._env, self._job, self._stack = count, env, None, ExitStack()

    def _start(self):
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (cwd := self._folder / "cwd").mkdir()
        # An idle rank sleeps on its pipe. The pipe closes when this process ends, however it ends.
        self._bells = []
        for rank in range(self.count):
            os.mkfifo(path := self._folder / f"bell-{rank}")
            self._bells.append(os.open(path, os.O_RDWR))
            self._stack.callback(os.close, self._bells[-1])
        self._job, self._calls = self._stack.enter_context(Job([*SERVER, self._folder, self.count], cwd, self._env)), 0

    def _send(self, call):
        post(self._folder / f"call-{self._calls}", call)
        for bell in self._bells:
            os.write(bell, b"!")

    def run(self, function, *args, **kwargs):
        """Return the function's result on each rank. If it raises on any, fail the test with that traceback."""
        if self._job is None:
            self._start()
        self._send((function, args, kwargs))
        paths = [self._folder / f"reply-{self._calls}-{rank}" for rank in range(self.count)]
        self._calls += 1

        def read_replies():
            return [pickle.loads(path.read_bytes()) for path in paths if path.exists()]

        def has_ended():
            replies = read_replies()
            return len(replies) == self.count or any(error for _, error in replies) or self._has_exited()

        wait_until(has_ended, CALL_SECONDS)
        replies = read_replies()
        errors = [error for _, error in replies if error]
        if errors or len(replies) < self.count:
            report = "\n".join(errors) or f"Not every rank replied.\n{self._job.stderr[-5000:]}"
            self._kill()  # The other ranks may be waiting in a collective.
            pytest.fail(report, pytrace=False)
        return [result for result, _ in replies]

    def _has_exited(self):
        return self._job.process.poll() is not None

    def _kill(self):
        self._job = None
        self._stack.close()

    def stop(self):
        """Let the program end, and check that it ends well."""
        if self._job is not None:
            try:
                self._send(None)
                finished = self._job.finish(120)
                assert finished.code == 0, finished.stderr[-5000:]
            finally:
                self._kill()


def run_as_program(function, *args, cwd, **options):
    """Call the function in a new program that starts its own ranks, for a test of how it starts or ends them.

    Returns the finished process. Its `result` is that of the function in the main process.
    """
    (folder := cwd / "calls").mkdir()
    post(folder / "call-0", (function, args, {}))
    return execute([*SERVER, folder], cwd, **options)
