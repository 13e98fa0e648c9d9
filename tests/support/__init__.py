"""Code that several test files share. The helpers for running programs are imported from here."""

from support.processes import (
    COMMAND,
    PROGRAMS,
    QUIET_ENVIRONMENT,
    ROOT,
    SAMPLES,
    Finished,
    Job,
    execute,
    free_port,
    run,
    wait_until,
    write,
)

__all__ = [
    "COMMAND",
    "PROGRAMS",
    "QUIET_ENVIRONMENT",
    "ROOT",
    "SAMPLES",
    "Finished",
    "Job",
    "execute",
    "free_port",
    "run",
    "wait_until",
    "write",
]
