"""`save` in a process that is killed or short of memory."""

import signal
import sys

import pytest

from support import execute, saving, write

lite, path = saving.lite, saving.path
pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A program saves 128 MiB, measures its memory, and is killed when the next save has written its first MiB."""
    folder = tmp_path_factory.mktemp("killed")
    program = """
        import os, resource, signal, sys
        import torch
        from fabric_compat import Lite

        def peak():
            if sys.platform == "darwin":
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            # getrusage would start from the peak of the process that started this one.
            return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

        lite = Lite()
        lite.save({"step": 1}, "out/last.pt")
        weights = [torch.ones(2**24), torch.ones(2**24)]
        before = peak()
        lite.save(weights, "large.pt")
        print(peak() - before, os.path.getsize("large.pt"), flush=True)
        os.remove("large.pt")

        # The write that passes the limit raises SIGXFSZ, which makes the moment of the kill exact.
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        lite.save(weights, "out/last.pt")
    """
    return folder / "out", execute([sys.executable, write(folder / "program.py", program)], folder)


def test_a_kill_in_mid_write_leaves_the_previous_file(lite, killed):
    folder, finished = killed
    assert finished.code == -signal.SIGKILL, finished.stderr
    assert lite.load(folder / "last.pt") == {"step": 1}
    (part,) = set(folder.iterdir()) - {folder / "last.pt"}
    assert part.stat().st_size == 2**20
    assert part.name.startswith(".") and part.suffix != ".pt"


def test_saving_makes_no_second_copy_in_memory(killed):
    growth, size = map(int, killed[1].stdout.split())
    assert size > 2**27 and growth < size / 8
