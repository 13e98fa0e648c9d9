"""The worker processes of a conversion, and conversions that are killed."""

import os
import signal
import sys

import psutil
import pytest

from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import jobs as _jobs
from fabric_compat.weights.files import pool as _pool
from support import conversion_faults, execute, write
from support.conversion_faults import SECOND, cut, refused
from support.hf_folders import (
    FUSE,
    assert_same,
    contents,
    tensors_in,
    write_folder,
)

src, dst = conversion_faults.src, conversion_faults.dst


@pytest.fixture
def processes(monkeypatch):
    """Makes every job a large one, and lists the workers that start."""
    started, stock = [], _pool.subprocess.Popen
    monkeypatch.setattr(_pool, "SMALL_JOB_BYTES", 0)
    monkeypatch.setattr(_pool.subprocess, "Popen", lambda *a, **k: started.append(stock(*a, **k)) or started[-1])
    return started


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "expected"), [(1, 0), (2, 2), (50, 3)])
def test_the_pool_is_bounded_and_writes_the_same(tmp_path, src, processes, workers, expected):
    found = tensors_in(convert(src, tmp_path / "dst", "mindformers", FUSE, workers=workers))
    assert len(processes) == expected
    assert all(process.returncode is not None for process in processes)
    assert_same(found, tensors_in(convert(src, tmp_path / "alone", "mindformers", FUSE, workers=1)))


@pytest.mark.slow
def test_a_killed_worker(tmp_path, src, dst, processes):
    def kill(size):
        for process in processes:
            process.send_signal(signal.SIGKILL)

    plan = _jobs.plan_conversion_job(write_folder(tmp_path / "many", shards=25), "mindformers", FUSE)
    message = r"writing model-\d+-of-00025.safetensors was killed by signal 9.*fewer workers"
    refused(tmp_path, message, lambda: _jobs.write_plan(plan, dst, 2, kill), RuntimeError)
    assert not any(psutil.pid_exists(process.pid) for process in processes)


@pytest.mark.slow
def test_an_error_in_a_worker_reaches_the_caller(tmp_path, src, dst, processes):
    plan = _jobs.plan_conversion_job(src, "mindformers", FUSE)
    cut(100)(src)
    refused(tmp_path, f"{SECOND} has been cut short", lambda: _jobs.write_plan(plan, dst, 2))


@pytest.mark.slow
def test_after_a_kill_between_the_renames_the_next_run_tidies_up(tmp_path, src, dst):
    program = """if True:
        import os, pathlib, sys
        from fabric_compat.weights import convert_hf_safetensors_multiprocess
        from fabric_compat.weights.files import pool as _pool

        _pool.SMALL_JOB_BYTES, stock = 0, pathlib.Path.rename
        pathlib.Path.rename = lambda path, to: os.kill(os.getpid(), 9) if path.name == "new" else stock(path, to)
        print("started once", "torch" in sys.modules, flush=True)
        convert_hf_safetensors_multiprocess("src", "dst", "litgpt", workers=2)
    """
    before = contents(dst)
    finished = execute([sys.executable, write(tmp_path / "unguarded.py", program)], tmp_path)
    assert (finished.code, finished.stdout) == (-9, "started once False\n"), finished.stderr
    with pytest.raises(ZeroDivisionError):
        _jobs.write_plan(_jobs.plan_conversion_job(src, "litgpt", None), dst, 1, lambda size: 1 / 0)
    assert contents(dst) == before
    assert sorted(os.listdir(tmp_path)) == ["dst", "src", "unguarded.py"]
