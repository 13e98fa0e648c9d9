"""Running programs in processes of their own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "programs"
SAMPLES = ROOT / "tests" / "compat" / "samples"
COMMAND = [sys.executable, "-m", "fabric_compat"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# One thread for each rank, traffic on loopback only, and no question from torch-xla to a cloud metadata server.
QUIET_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def results(self):
        """The JSON values that a successful program printed on lines that start with RESULT."""
        assert self.code == 0, self.stdout + self.stderr
        return [json.loads(line[7:]) for line in self.stdout.splitlines() if line.startswith("RESULT ")]

    @property
    def result(self):
        (only,) = self.results
        return only


class Job:
    """A command in a session of its own. Output goes to files, because a pipe stays open while any child lives."""

    def __init__(self, command, cwd, env=None, stdin=""):
        self._folder = tempfile.TemporaryDirectory()
        self._paths = [Path(self._folder.name, name) for name in ("in", "out", "err")]
        self._paths[0].write_text(stdin)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open(mode)) for path, mode in zip(self._paths, "raa", strict=True)]
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=cwd,
                env={name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None},
                stdin=files[0],
                stdout=files[1],
                stderr=files[2],
                start_new_session=True,
                # A shell has background jobs ignore Ctrl-C, and their children would inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def stdout(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def stderr(self):
        return self._paths[2].read_text(errors="replace")

    def wait_for(self, condition, timeout=120):
        wait_until(lambda: condition() or self.process.poll() is not None, timeout)
        assert condition(), self.stdout + self.stderr

    def survivors(self):
        """The processes of the job that still run, orphans included."""
        import psutil  # Only here, so that the GPU tests run without it.

        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
        return found

    def finish(self, timeout=300):
        try:
            return Finished(self.process.wait(timeout), self.stdout, self.stderr)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.stdout}{self.stderr}") from None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._folder.cleanup()


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def execute(command, cwd, *, env=None, stdin="", timeout=300):
    """Run a command to its end. A value of `None` in `env` unsets that variable."""
    with Job(command, cwd, env, stdin) as job:
        return job.finish(timeout)


def run(*words, cwd, **options):
    """`fabric-compat run WORDS...`"""
    return execute([*COMMAND, "run", *words], cwd, **options)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
