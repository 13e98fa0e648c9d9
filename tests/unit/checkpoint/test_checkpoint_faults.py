"""Kills, full disks, damage, second writers and saves in the background. None may leave a run that cannot resume."""

import errno
import itertools
import os
import threading
import uuid

import pytest

from fabric_compat.checkpoint import Checkpoint, load_state_dict
from fabric_compat.checkpoint.store import storage as _storage
from fabric_compat.checkpoint.store.directory import MARKER
from support.checkpoint_runs import a_whole_run, run_of, state_at


def steps_in(folder):
    states = [load_state_dict(path.parent) for path in sorted(folder.glob(f"*/{MARKER}"))]
    assert all((state["weights"] == state["step"]).all() for state in states)
    return [state["step"] for state in states]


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


@pytest.mark.exhaustive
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
        assert len([path for path in folder.rglob("*") if path.is_file()]) == 3 * len(steps_in(folder))
        if not saboteur.has_struck:
            break
    assert [timeline for timeline in timelines if timeline not in seen] == []


def test_the_marker_is_written_after_everything_is_synced(tmp_path, monkeypatch):
    events = []
    for name, describe in {"fsync": lambda fd: os.readlink(f"/proc/self/fd/{fd}"), "link": lambda _, to: to}.items():
        stock = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, f=stock, d=describe: (events.append(d(*args)), f(*args)))
    run_of(tmp_path, 1)
    names = [os.path.basename(event) for event in events]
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


def test_a_file_system_in_memory():
    a_whole_run(f"memory://{uuid.uuid4().hex}/run")
