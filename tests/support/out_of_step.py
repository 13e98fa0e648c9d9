"""Run a case of `programs/out_of_step.py`."""

from support import COMMAND, PROGRAMS, Job


def read_last_line(folder, case, accelerator, strategy, rank, env=None):
    """Return the last line of the job, which has to fail. The pipe stays open while any of its processes lives."""
    command = [*COMMAND, "run", PROGRAMS / "out_of_step.py", case, accelerator, strategy, rank]
    # Through a pipe, because a rank with a full disk cannot write to a file.
    piped = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat >&2', "bash", *command]
    with Job(piped, folder, {**(env or {}), "TESTS_QUICK_EXIT": None}) as job:
        finished = job.finish(120)
    assert finished.code == 1, finished.stderr
    return finished.stderr.splitlines()[-1]
