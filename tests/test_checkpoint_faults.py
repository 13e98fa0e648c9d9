"""Kills, full disks, damage, second writers and saves in the background. None may leave a run that cannot resume."""

import errno
import itertools
import os
import shutil
import signal
import sys
import threading
import uuid

import pytest
import torch

from fabric_compat.checkpoint import Checkpoint, _storage, load_state_dict
from fabric_compat.checkpoint._series import MARKER
from support import Job, execute, free_port, wait_until, write


def state_at(step):
    return {"step": step, "weights": torch.full((5000,), float(step))}


def run_of(folder, count, **options):
    ckpt = Checkpoint(folder, **options)
    for step in range(1, count + 1):
        ckpt.save(state_at(step))
    return ckpt


def steps_in(folder):
    states = [load_state_dict(each.parent) for each in sorted(folder.glob(f"*/{MARKER}"))]
    assert all((each["weights"] == each["step"]).all() for each in states)
    return [each["step"] for each in states]


class Killed(BaseException):
    pass


class Saboteur:
    """Fails the n-th operation that changes the disk. After a kill, nothing else happens either."""

    def __init__(self, patch, countdown, error):
        self.countdown, self.error, self.has_struck = countdown, error, False
        for name in ("fsync", "link", "replace", "remove", "rmdir", "mkdir"):
            patch.setattr(os, name, self.guarded(getattr(os, name)))
        patch.setattr(_storage, "open", self.guarded(self.open), raising=False)

    def guarded(self, function):
        def call(*args, **kwargs):
            self.countdown -= 1
            if self.countdown == -1 or (self.has_struck and isinstance(self.error, Killed)):
                self.has_struck = True
                raise self.error
            return function(*args, **kwargs)

        return call

    def open(self, path, mode):
        file = open(path, mode)  # noqa: SIM115
        file.write = self.guarded(file.write)
        return file


@pytest.mark.filterwarnings("ignore:Cannot delete old")
@pytest.mark.parametrize("error", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full"])
@pytest.mark.parametrize(
    ("count", "keep", "rewind_to", "timelines"),
    [
        pytest.param(0, 5, None, [[], [100]], id="first"),
        pytest.param(2, 5, None, [[1, 2], [1, 2, 100]], id="save"),
        pytest.param(1, 1, None, [[1], [1, 100], [100]], id="rotation"),
        pytest.param(4, 5, 1, [[1, 2, 3, 4], [1, 2, 3], [1, 2], [1, 100]], id="rewind"),
    ],
)
def test_a_fault_at_any_file_operation(tmp_path, monkeypatch, error, count, keep, rewind_to, timelines):
    seen = []
    for countdown in itertools.count():
        ckpt = run_of(folder := tmp_path / str(countdown), count, max_to_keep=keep)
        if rewind_to:
            ckpt.restore_dict(f"{folder}/ckpt-{rewind_to}")
        with monkeypatch.context() as patch:
            saboteur = Saboteur(patch, countdown, error)
            try:
                ckpt.save(state_at(100))
            except type(error):
                pass
            else:
                assert 100 in steps_in(folder)
        seen.append(left := steps_in(folder))
        assert left in timelines
        # After an error the same object tries again. After a kill a new one resumes, and reuses the number.
        if isinstance(error, Killed):
            ckpt = Checkpoint(folder, max_to_keep=keep)
            assert ckpt.restore_or_initialize(state_at(0))["step"] == (left or [0])[-1]
        ckpt.save(state_at(200))
        assert steps_in(folder)[-1] == 200
        assert len([each for each in folder.rglob("*") if each.is_file()]) == 3 * len(steps_in(folder))
        if not saboteur.has_struck:
            break
    assert [each for each in timelines if each not in seen] == []


def test_the_marker_is_written_after_everything_is_synced(tmp_path, monkeypatch):
    events = []
    for name, describe in {"fsync": lambda fd: os.readlink(f"/proc/self/fd/{fd}"), "link": lambda _, to: to}.items():
        stock = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, f=stock, d=describe: (events.append(d(*args)), f(*args)))
    run_of(tmp_path, 1)
    names = [os.path.basename(each) for each in events]
    assert {"rank-0.bin", "rank-0.json", "draft", "ckpt-1", tmp_path.name} <= set(names[: names.index(MARKER)])
    assert names[-1] == "ckpt-1"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {"flipped": flip_a_bit, "cut": lambda path: os.truncate(path, 10), "empty": lambda path: os.truncate(path, 0)}


@pytest.mark.parametrize(
    ("name", "damage"), [*itertools.product(["rank-0.bin", "rank-0.json", MARKER], DAMAGES), ("rank-0.bin", "missing")]
)
def test_damage_falls_back_with_a_warning(tmp_path, name, damage):
    run_of(tmp_path, 2)
    DAMAGES.get(damage, os.remove)(next(tmp_path.glob(f"ckpt-2/**/{name}")))
    ckpt = Checkpoint(tmp_path)
    with pytest.raises(ValueError, match="ckpt-2 is damaged"):
        ckpt.restore(state_at(0), f"{tmp_path}/ckpt-2")
    with pytest.warns(RuntimeWarning, match=f"ckpt-2 is damaged: .*{name}"):
        assert ckpt.restore_or_initialize(state_at(0))["step"] == 1
    ckpt.save(state_at(3))
    assert steps_in(tmp_path) == [1, 3]


def test_a_run_that_is_all_damaged_is_not_started_again(tmp_path):
    run_of(tmp_path, 1)
    flip_a_bit(next(tmp_path.rglob("*.bin")))
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint(tmp_path).restore_or_initialize(state_at(0))


def test_an_error_of_the_disk_is_not_taken_for_damage(tmp_path, monkeypatch):
    def size(self, path):
        raise OSError(errno.EIO, "Input/output error")

    run_of(tmp_path, 2)
    monkeypatch.setattr(_storage.Storage, "size", size)
    with pytest.raises(OSError, match="Input/output"):
        Checkpoint(tmp_path).restore_dict()


def test_an_object_that_never_restored_leaves_the_run_alone(tmp_path):
    run_of(tmp_path, 3)
    with pytest.raises(FileExistsError, match="restore_or_initialize"):
        Checkpoint(tmp_path).save(state_at(0))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_second_writer_may_restore_and_is_caught_when_it_saves(tmp_path):
    first, second = run_of(tmp_path, 1), Checkpoint(tmp_path)
    second.restore_dict(), first.save(state_at(2))
    with pytest.raises(RuntimeError, match="Another writer"):
        second.save(state_at(9))
    assert steps_in(tmp_path) == [1, 2]


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writes of other threads until it is set."""
    gate, stock = threading.Event(), _storage.Storage.write

    def write(*args):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        stock(*args)

    monkeypatch.setattr(_storage.Storage, "write", write)
    yield gate
    gate.set()


def test_a_save_in_the_background_holds_the_state_of_its_moment(tmp_path, gate):
    ckpt, state = run_of(tmp_path, 1, max_to_keep=1), state_at(2)
    assert ckpt.save(state, blocking=False) == f"{tmp_path}/ckpt-2"
    state["weights"] += 1
    assert steps_in(tmp_path) == [1]
    gate.set(), ckpt.wait()
    assert steps_in(tmp_path) == [2]
    ckpt.save(state_at(3), blocking=False)
    assert ckpt.restore_dict()["step"] == 3


def test_a_writer_that_is_overtaken_hears_of_it_at_its_next_call(tmp_path, gate):
    first, second = run_of(tmp_path, 1), Checkpoint(tmp_path)
    second.restore_dict(), second.save(state_at(9), blocking=False), first.save(state_at(2)), gate.set()
    with pytest.raises(RuntimeError, match="Another writer"):
        second.save(state_at(10))
    assert steps_in(tmp_path) == [1, 2]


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
        for batch in batches:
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


def a_whole_run(url, **options):
    ckpt = run_of(url, 4, max_to_keep=3, **options)
    ckpt.restore_dict(f"{url}/ckpt-2"), ckpt.save(state_at(30), blocking=False), ckpt.wait()
    other = Checkpoint(url, **options)
    assert other.latest_checkpoint == f"{url}/ckpt-3"
    assert other.restore(state_at(0))["weights"].mean() == 30
    other.save(state_at(40))
    with pytest.raises(RuntimeError, match="Another writer"):
        ckpt.save(state_at(0))


def test_a_file_system_in_memory():
    a_whole_run(f"memory://{uuid.uuid4().hex}/run")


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
