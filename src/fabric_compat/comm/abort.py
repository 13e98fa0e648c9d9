"""End the job from a background thread, when the main thread is blocked in a collective and cannot raise."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from fabric_compat.utils.exiting import exit_now

# The attribute in which a copy of another rank's error says where it happened.
ORIGIN_ATTRIBUTE = "_fabric_compat_rank"
# The attribute in which an error names the rank that had finished when it was needed.
FINISHED_ATTRIBUTE = "_fabric_compat_finished_rank"


@dataclass(frozen=True)
class Cause:
    """Why a job ends. `what` continues the sentence that begins with the rank."""

    rank: int
    what: str
    traceback: str = ""


def last_line(cause: str) -> str:
    return f"fabric-compat: the job ended because {cause}"


def find_cause(error: BaseException, own_rank: int) -> Cause:
    """Return the rank that is to blame for an error of this rank, and what it did."""
    what, trace = describe_error(error), "".join(traceback.format_exception(error))
    if (finished := vars(error).get(FINISHED_ATTRIBUTE)) is not None:
        return Cause(finished, f"finished, and rank {own_rank} then {what}", trace)
    return Cause(vars(error).get(ORIGIN_ATTRIBUTE, own_rank), what, trace)


def describe_error(error: BaseException) -> str:
    """Return the error's type and the first line of its message, as in `raised ValueError: no data`."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"raised {': '.join([type(error).__name__, *lines[:1]])}"


# By process id, because a fork inherits this module but not the supervisor.
_handlers: dict[int, Callable[[Cause], None]] = {}
_failing_processes: set[int] = set()


def set_abort_handler(handler: Callable[[Cause], None]) -> None:
    """Let the supervisor end the job in its own way, so that it also ends the other ranks."""
    _handlers[os.getpid()] = handler


def mark_job_as_failing() -> None:
    """Record that the job is being ended, so that this rank waits for no other on its way out."""
    _failing_processes.add(os.getpid())


def is_job_failing() -> bool:
    return os.getpid() in _failing_processes


def abort_job(cause: Cause) -> None:
    """End the job, through the supervisor if this process has one. In that case the call returns."""
    mark_job_as_failing()
    if (handler := _handlers.get(os.getpid())) is None:
        exit_now(1, cause.traceback + last_line(f"rank {cause.rank} {cause.what}"))
    handler(cause)
