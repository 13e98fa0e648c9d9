"""Checkpoints of a process that exits or gets a signal, and checkpoints on an S3 server."""

import os
import shutil
import signal
import sys

import pytest
import torch

from fabric_compat.checkpoint import Checkpoint, load_state_dict
from support import Job, execute, free_port, wait_until, write
from support.checkpoint_runs import a_whole_run


@pytest.mark.slow
def test_a_background_save_is_finished_at_exit_and_its_error_is_not_lost(tmp_path):
    source = """
        import resource, signal, torch
        from fabric_compat.checkpoint import Checkpoint

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26))
        Checkpoint("fits").save({"a": torch.ones(2**23)}, blocking=False)
        Checkpoint("large").save({"a": torch.ones(2**25)}, blocking=False)
    """
    finished = execute([sys.executable, write(tmp_path / "train.py", source)], tmp_path)
    assert finished.code == 1
    assert "saving large/ckpt-1 in the background failed: [Errno 27]" in finished.stderr.splitlines()[-1]
    assert load_state_dict(tmp_path / "fits")["a"].sum() == 2**23
    assert list(tmp_path.glob("large/*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.full)])
def test_a_signal_to_every_process_of_a_job_ends_in_a_checkpoint(tmp_path, number):
    source = """
        import pathlib, time, torch
        from fabric_compat.checkpoint import Checkpoint

        loader = torch.utils.data.DataLoader(range(1000), num_workers=2, multiprocessing_context="fork")
        ckpt, batches = Checkpoint("run", {"data": loader}, preemptible=True), iter(loader)
        unregistered = torch.utils.data.DataLoader(range(1000), num_workers=1, multiprocessing_context="fork")
        for batch, _ in zip(batches, unregistered):
            pathlib.Path("started").touch()
            time.sleep(0.5)
            if ckpt.save_if_preempted({"next": batch + 1}):
                break
    """
    with Job([sys.executable, write(tmp_path / "train.py", source)], tmp_path) as job:
        job.wait_for((tmp_path / "started").exists)
        os.killpg(job.process.pid, number)
        assert job.finish(60).code == 0, job.stderr
        assert job.survivors() == []
    loader = torch.utils.data.DataLoader(range(1000), num_workers=2)
    assert Checkpoint(tmp_path / "run", {"data": loader}).restore_dict()["next"] == next(iter(loader))


@pytest.mark.slow
def test_a_pool_closes_and_a_forked_rank_listens(tmp_path):
    source = """
        import multiprocessing, signal
        from fabric_compat.checkpoint import Checkpoint

        def work():
            ckpt.restore_or_initialize({})
            signal.raise_signal(signal.SIGTERM)
            assert ckpt.save_if_preempted({})

        ckpt, fork = Checkpoint("run", preemptible=True), multiprocessing.get_context("fork")
        for _ in range(10):
            with fork.Pool(2) as pool:
                pool.map(abs, range(4))
        sleeper, rank = fork.Process(target=signal.pause), fork.Process(target=work)
        sleeper.start(), sleeper.terminate(), sleeper.join(), rank.start(), rank.join()
        print("RESULT", [sleeper.exitcode, rank.exitcode])
    """
    finished = execute([sys.executable, write(tmp_path / "train.py", source)], tmp_path, timeout=100)
    assert finished.result == [-signal.SIGTERM, 0]


@pytest.mark.parametrize(
    ("strategy", "culprit"),
    [
        pytest.param("ddp_fork", 1, marks=pytest.mark.slow),
        *(pytest.param(*case, marks=pytest.mark.full) for case in (("ddp_fork", 0), ("ddp", 0), ("ddp", 1))),
    ],
)
def test_a_background_save_is_finished_when_a_rank_raises(tmp_path, strategy, culprit):
    source = f"""
        import time
        from fabric_compat import Lite
        from fabric_compat.checkpoint import Checkpoint
        from fabric_compat.checkpoint.store.storage import Storage

        class Program(Lite, release="2"):
            def run(self):
                write = Storage.write
                Storage.write = lambda *args: (time.sleep(1.5), write(*args))
                Checkpoint("run").save({{"step": 5}}, blocking=False)
                if self.global_rank == {culprit}:
                    raise ValueError("a bad batch")
                self.barrier()

        Program("cpu", "{strategy}", 2).run()
    """
    finished = execute([sys.executable, write(tmp_path / "train.py", source)], tmp_path)
    assert f"rank {culprit} raised ValueError: a bad batch" in finished.stderr.splitlines()[-1]
    assert load_state_dict(tmp_path / "run") == {"step": 5}


@pytest.mark.slow
def test_a_last_background_save_can_still_use_a_thread_pool(tmp_path):
    """The client of an object store needs one to look up a host's name."""
    source = """
        import concurrent.futures, time
        from fabric_compat.checkpoint import Checkpoint
        from fabric_compat.checkpoint.store.storage import Storage

        pool, write = concurrent.futures.ThreadPoolExecutor(), Storage.write
        Storage.write = lambda *args: (time.sleep(0.3), pool.submit(write, *args).result())
        Checkpoint("run").save({"step": 5}, blocking=False)
    """
    assert execute([sys.executable, write(tmp_path / "train.py", source)], tmp_path).code == 0
    assert load_state_dict(tmp_path / "run") == {"step": 5}


@pytest.mark.full
def test_an_s3_server_on_loopback(tmp_path, monkeypatch):
    import s3fs

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = shutil.which("moto_server", path=os.path.dirname(sys.executable))
    with Job([server, "-H", "127.0.0.1", "-p", (port := free_port())], tmp_path) as job:
        assert wait_until(lambda: "Running on" in job.stderr, 60), job.stderr
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
        (files := s3fs.S3FileSystem(**options)).mkdir("bucket")
        a_whole_run("s3://bucket/run", storage_options=options)
        assert len(files.find("bucket")) == 9
