"""Run one program under the probe until it has made enough steps."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fabric_compat.config.settings import (
    OVERRIDES_VARIABLE,
    PLAIN_VARIABLE,
    PROBE_VARIABLE,
    RELEASE_VARIABLE,
    Overrides,
    prepend_startup_folder,
)
from fabric_compat.verify._steps import Step
from fabric_compat.verify.probe import ProbeSettings

_TAIL_LINES = 15
_CHANGED_RESULT = re.compile(r"([^\s]+:\d+): \w+: (FC6\d[23] `[^`]*`)")


@dataclass(frozen=True)
class Launch:
    """The words after `python`, and the folder to run them in."""

    words: Sequence[str]
    folder: Path
    is_plain: bool
    release: str
    # The options of `run`, for a program that is not started through it.
    overrides: Overrides = field(default_factory=Overrides)


@dataclass(frozen=True)
class Trace:
    steps: dict[int, list[Step]]
    # How the program failed before it had made its steps, and the end of its output.
    failure: str | None
    # The warnings of the bridges that have changed a result, each with its place.
    bridged: tuple[str, ...] = ()


def trace(launch: Launch, steps: int, seed: int, timeout: float) -> Trace:
    with tempfile.TemporaryDirectory(prefix="fabric-compat-") as name:
        folder, log = Path(name), Path(name, "output")
        environment = {
            **os.environ,
            PROBE_VARIABLE: json.dumps(asdict(ProbeSettings(name, steps, seed, os.getpid(), launch.release))),
            OVERRIDES_VARIABLE: json.dumps(launch.overrides.given()),
            RELEASE_VARIABLE: launch.release,
            PLAIN_VARIABLE: "1" * launch.is_plain,
            "PYTHONPATH": prepend_startup_folder(os.environ.get("PYTHONPATH")),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "PYTHONUNBUFFERED": "1",
            # What the killed processes leave behind goes with the folder.
            "TMPDIR": name,
        }
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *launch.words],
                cwd=launch.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            problem = _wait(process, folder, steps, timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        text = log.read_text(errors="replace")
        tail = "\n".join(text.splitlines()[-_TAIL_LINES:])
        bridged = tuple(dict.fromkeys(f"{place} {warning}" for place, warning in _CHANGED_RESULT.findall(text)))
        return Trace(_read(folder, steps), problem and f"{problem}. The end of its output:\n{tail}", bridged)


def _wait(process: subprocess.Popen[bytes], folder: Path, steps: int, timeout: float) -> str | None:
    """Wait for the steps, and return how the program failed, if it did. The time limit applies to each step."""
    size, deadline = 0, time.monotonic() + timeout
    while (code := process.poll()) is None:
        if (now := sum(path.stat().st_size for path in folder.glob("*.jsonl"))) != size:
            size, deadline, ranks = now, time.monotonic() + timeout, _read(folder, steps)
            if ranks and all(len(rank) == steps and len(ranks) == rank[0].world_size for rank in ranks.values()):
                return None
        if time.monotonic() > deadline:
            return f"made no optimizer step for {timeout:g} s (--timeout)"
        time.sleep(0.1)
    return f"exited with code {code}" if code else None


def _read(folder: Path, steps: int) -> dict[int, list[Step]]:
    # The last piece is empty, or a line that is still being written.
    lines = {int(path.stem): path.read_text(encoding="utf-8").split("\n")[:-1] for path in folder.glob("*.jsonl")}
    return {rank: [Step(**json.loads(line)) for line in lines[rank][:steps]] for rank in sorted(lines) if lines[rank]}
