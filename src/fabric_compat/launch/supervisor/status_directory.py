"""The folder in which the processes of one machine post their status. Unlike a pipe, it outlives any of them."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fabric_compat.comm.abort import Cause, find_cause, last_line
from fabric_compat.utils.atomic import replace_file

POLL_SECONDS = 0.1
# How long a process has to react when it is told to stop, and then to finish its `finally` blocks.
ANSWER_SECONDS = 1.0
CLEANUP_SECONDS = 15.0

_LOST_PEER = re.compile(
    r"Connection (was likely closed|closed by peer|reset by peer)|gloo/transport|Broken pipe|remote process exited"
    r"|NCCL communicator was aborted"
)


@dataclass(frozen=True)
class Failure:
    rank: int
    what: str
    exit_code: int = 1
    traceback: str = ""
    # Whether the failure is only a consequence of another rank's exit, such as a lost connection.
    is_secondary: bool = False
    # An exception that has left `run` may still be caught.
    is_final: bool = True
    time: float = 0.0
    # The rank that is to blame, if `rank` has only noticed its failure.
    culprit: int | None = None
    # Whether the rank prints the traceback itself.
    is_printed: bool = True

    @classmethod
    def from_error(cls, rank: int, error: BaseException, *, is_final: bool) -> Failure:
        cause = find_cause(error, rank)
        what, code = cause.what, 1
        if isinstance(error, KeyboardInterrupt):
            what, code = "was interrupted by SIGINT (KeyboardInterrupt)", 130
        elif isinstance(error, SystemExit) and isinstance(error.code, int):
            what, code = f"exited with code {error.code}", error.code
        is_secondary = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) is not None
        return cls(rank, what, code, cause.traceback, is_secondary, is_final, time.time(), cause.rank, not is_secondary)

    @classmethod
    def from_cause(cls, rank: int, cause: Cause) -> Failure:
        return cls(rank, cause.what, traceback=cause.traceback, time=time.time(), culprit=cause.rank, is_printed=False)

    def __str__(self) -> str:
        return last_line(f"rank {self.rank if self.culprit is None else self.culprit} {self.what}")


@dataclass(frozen=True)
class StatusDirectory:
    folder: str
    # What this process could not write, because the disk is full. It can still read that back.
    unwritten: dict[str, object] = field(default_factory=dict)

    @classmethod
    def create(cls) -> StatusDirectory:
        return cls(tempfile.mkdtemp(prefix="fabric-compat-"))

    def __enter__(self) -> StatusDirectory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> bool:
        """Remove the folder. Of several processes that try, only one gets `True`."""
        try:
            os.rename(self.folder, f"{self.folder}.closed")
        except OSError:
            return False
        shutil.rmtree(f"{self.folder}.closed", ignore_errors=True)
        return True

    def post(self, name: str, value: object) -> None:
        try:
            with replace_file(Path(self.folder, name), durable=False) as file:
                file.write(json.dumps(value).encode())
            self.unwritten.pop(name, None)
        except OSError:
            self.unwritten[name] = value

    def read(self, name: str) -> Any:
        if name in self.unwritten:
            return self.unwritten[name]
        try:
            return json.loads(Path(self.folder, name).read_text(encoding="utf-8"))
        except OSError:
            return None

    def post_finish(self, rank: int) -> None:
        self.post(f"finished-{rank}", time.time())

    def read_finish_time(self, rank: int) -> float | None:
        seconds: float | None = self.read(f"finished-{rank}")
        return seconds

    def post_failure(self, rank: int, failure: Failure | None) -> None:
        self.post(f"failure-{rank}", failure and asdict(failure))

    def failure(self, rank: int) -> Failure | None:
        fields = self.read(f"failure-{rank}")
        return None if fields is None else Failure(**fields)

    def has_rank_raised(self) -> bool:
        """Whether a rank has failed by an error of its own. Unlike a killed rank, it can still finish a save."""
        ranks = (int(path.name.removeprefix("failure-")) for path in Path(self.folder).glob("failure-*"))
        return any(failure and not failure.is_secondary for failure in map(self.failure, ranks))

    def post_answer(self, rank: int) -> None:
        self.post(f"answer-{rank}", time.time())

    def has_answered(self, rank: int, since: float) -> bool:
        """Whether the rank's main thread has reacted to a signal or an exception, and so is not stuck in C."""
        return bool((self.read(f"answer-{rank}") or 0) >= since)
