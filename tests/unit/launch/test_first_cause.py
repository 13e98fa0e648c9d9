"""Which failure the supervisor names, when a rank has ended without a record of why."""

import threading
import time

import pytest

from fabric_compat.launch.supervisor.child_processes import Child, ChildProcesses
from fabric_compat.launch.supervisor.status_directory import Failure, StatusDirectory


@pytest.mark.parametrize(("code", "words"), [(1, "rank 1 raised OSError"), (-9, "rank 1 was killed by SIGKILL")])
def test_a_late_witness_explains_an_exception_but_not_a_signal(code, words):
    with StatusDirectory.create() as status:
        processes = ChildProcesses(status, children=[Child(0, 0, lambda: None), Child(1, 0, lambda: code)])
        report = Failure(0, "raised OSError", time=time.time() + 1, culprit=1)
        (witness := threading.Timer(0.05, status.post_failure, (0, report))).start()
        cause = processes.find_first_cause()
        witness.join()
    assert words in str(cause)
