"""Supervise the ranks of one machine, so that a failure ends them all and its cause is printed last.

When a rank dies:

1. If it raised an exception, it writes a `Failure` to the `StatusDirectory` (`rank.py`). If it was killed, its exit
code is all that remains.
2. The parent polls that directory and the exit codes. Under `ddp` the parent is the machine's first rank (`script.py`),
and under `ddp_spawn` it is the waiting script (`spawn.py`).
3. `ChildProcesses` picks the first cause, signals the other ranks so that their `finally` blocks run, and kills those
that do not respond (`child_processes.py`).
4. The parent prints the cause as its last line and exits, or raises it after spawning.

If the parent itself dies, each `ChildRank` notices and exits. Ranks on other machines fail in their next collective.
Ranks that are all alive but wait for each other are detected by `comm/rank_monitor.py`.
"""
