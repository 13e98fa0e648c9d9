"""`only`, `missing` and `skip_frozen`, restoring in place, and the cost of a save in file operations."""

import argparse
import csv
import itertools
import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.loggers import CSVLogger
from torch import nn
from torch.testing import assert_close

from fabric_compat.checkpoint import Checkpoint, MultihostCheckpoint, load_state_dict
from fabric_compat.checkpoint.state.frozen_weights import compute_checksums
from fabric_compat.checkpoint.state.snapshot import take_snapshot
from fabric_compat.checkpoint.state.tree import Branch, Leaf
from fabric_compat.checkpoint.store import reader
from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit, make_token
from fabric_compat.checkpoint.store.payload import write_payload
from fabric_compat.checkpoint.store.storage import Storage
from fabric_compat.checkpoint.store.values import decode
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.strategies.shards import Shard
from support.checkpoint_runs import run_of, state_at
from support.training import network, on_cpu, train, with_optimizer

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def make_state(steps=0):
    model, optimizer = with_optimizer()
    train(model, optimizer, steps=steps)
    return {"model": model, "optimizer": optimizer, "step": steps}


def damage_last_byte(folder):
    data = bytearray((path := next(folder.rglob("rank-0.bin"))).read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("method", ["restore", "load_state"])
def test_only_reads_just_those_fields(tmp_path, method):
    Checkpoint(tmp_path).save({**(saved := make_state(3)), "unread": torch.ones(3)})
    damage_last_byte(tmp_path)
    state = getattr(Checkpoint(tmp_path), method)({**make_state(), "new": 1}, only=["model"])
    assert_close(state["model"].state_dict(), saved["model"].state_dict())
    assert (state["step"], state["new"], len(state["optimizer"].state)) == (0, 1, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"only": "model"}, TypeError, r"only=\['model'\]"),
        ({"only": ["net"]}, ValueError, "only= names 'net'"),
        ({"only": ["new"]}, ValueError, "Missing field 'new'"),
        ({"missing": "ignore"}, ValueError, "missing='ignore'"),
    ],
)
def test_a_bad_selection_is_named(tmp_path, options, error, message):
    Checkpoint(tmp_path).save(make_state())
    with pytest.raises(error, match=message):
        Checkpoint(tmp_path).restore({**make_state(), "new": 1}, **options)


def test_what_the_program_has_gained_keeps_its_value(tmp_path):
    Checkpoint(tmp_path).save({**(saved := make_state(3)), "config": {"rate": 1}, "args": argparse.Namespace(a=1)})
    template = {**make_state(), "config": {"rate": 0, "new": 2}, "args": argparse.Namespace(a=0, b=2), "new": 5}
    template["model"].register_buffer("scale", torch.tensor(7.0))
    state = Checkpoint(tmp_path, {"seen": (seen := [1])}).restore_or_initialize(template, missing="keep")
    assert [state[key] for key in ("step", "config", "new")] == [3, {"rate": 1, "new": 2}, 5]
    assert (vars(state["args"]), seen) == ({"a": 1, "b": 2}, [1])
    assert_close(dict(state["model"].state_dict()), {**saved["model"].state_dict(), "scale": torch.tensor(7.0)})
    with pytest.raises(ValueError, match="Unknown field 'optimizer'"):
        Checkpoint(tmp_path).restore({"model": network()}, missing="keep")


def test_a_restore_fills_the_tensors_that_are_there(tmp_path, monkeypatch):
    Checkpoint(tmp_path).save(saved := make_state(3))
    state, whole_reads, stock = make_state(1), [], reader.allocate
    moments = [values["exp_avg"] for values in state["optimizer"].state.values()]
    monkeypatch.setattr(reader, "allocate", lambda stored, *args: (whole_reads.append(stored), stock(stored, *args))[1])
    Checkpoint(tmp_path).restore(state)
    assert {stored.shape for stored in whole_reads} == {()}, "only the counts of steps are read into new memory"
    assert_close(moments, [values["exp_avg"] for values in saved["optimizer"].state.values()], rtol=0, atol=0)


def test_damage_in_the_last_tensor_changes_nothing(tmp_path):
    Checkpoint(tmp_path).save(make_state(3))
    damage_last_byte(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint(tmp_path).restore(state := make_state(1))
    for name in ("model", "optimizer"):
        assert repr(state[name].state_dict()) == repr(make_state(1)[name].state_dict())


def test_a_layer_with_its_own_loading_gets_copies(tmp_path):
    class Accumulating(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.detach().zero_().add_(state[f"{prefix}weight"])

    Checkpoint(tmp_path).save({"model": (saved := Accumulating(2, 2, bias=False))})
    assert_close(Checkpoint(tmp_path).restore({"model": Accumulating(2, 2, bias=False)})["model"].weight, saved.weight)


def test_a_template_that_aliases_the_model_does_not_overwrite_it(tmp_path):
    Checkpoint(tmp_path).save({"model": (last := make_state(3)["model"]), "best": (best := network().state_dict())})
    state = Checkpoint(tmp_path).restore({"model": (model := network()), "best": model.state_dict()})
    assert_close([model.state_dict(), state["best"]], [last.state_dict(), best])
    Checkpoint(tmp_path).load_state({"model": model, "best": model.state_dict()}, only=["best"])
    assert_close(model.state_dict(), last.state_dict())


def test_a_template_that_aliases_the_optimizer_does_not_overwrite_it(tmp_path):
    last, best = make_state(3)["optimizer"], make_state(2)["optimizer"].state_dict()["state"]
    Checkpoint(tmp_path).save({"optimizer": last, "best": best})
    live = make_state(1)["optimizer"]
    state = Checkpoint(tmp_path).restore({"optimizer": live, "best": live.state_dict()["state"]})
    assert_close([live.state_dict()["state"], state["best"]], [last.state_dict()["state"], best])


class Flattening(torch.optim.SGD):
    """Keeps its momentum in another shape than its weight has, as Muon does, and has a key of its own."""

    def state_dict(self):
        return {**super().state_dict(), "scaler": 2}

    def load_state_dict(self, state):
        self.scale = state["scaler"]
        super().load_state_dict(state)


def test_an_optimizer_may_reshape_its_state_and_add_keys(tmp_path):
    saved, restored = (Flattening([nn.Parameter(torch.ones(2, 2, 2))]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]] = {"momentum_buffer": torch.ones(2, 4)}
    Checkpoint(tmp_path).save({"optimizer": saved})
    Checkpoint(tmp_path).restore({"optimizer": restored})
    assert (restored.scale, restored.state_dict()["state"][0]["momentum_buffer"].tolist()) == (2, [[1] * 4] * 2)


@st.composite
def split_tensors(draw):
    """A tensor, and two ways to cut its flattened values."""
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    cuts = st.lists(st.integers(0, math.prod(shape)), max_size=3).map(lambda at: [0, *sorted(at), math.prod(shape)])
    return torch.arange(1.0, math.prod(shape) + 1).view(shape), draw(cuts), draw(cuts)


def cut(tensor, cuts):
    return [Shard(tuple(tensor.shape), tensor.view(-1)[a:b], a) for a, b in itertools.pairwise(cuts)]


@SEEDED
@given(split_tensors(), st.sampled_from([8, 20, 2**20]), st.sampled_from([torch.float32, torch.float64]))
def test_any_shard_is_read_from_any_others(case, block_bytes, dtype):
    tensor, saved_cuts, cuts = case
    folder = CheckpointDirectory(f"memory://{(token := make_token())}", "ckpt", {})
    receipts = [
        write_payload(
            folder, 1, token, rank, take_snapshot({"state": Branch({}, "state", {"t": Leaf(shard, "t")})}, {})
        )
        for rank, shard in enumerate(cut(tensor, saved_cuts))
    ]
    result = torch.zeros_like(tensor, dtype=dtype)
    with (
        mock.patch.object(reader, "_BLOCK_BYTES", block_bytes),
        reader.CheckpointReader(folder, 1, Commit(token, tuple(receipts)), 0) as opened,
    ):
        stored = decode(opened.tree["state"], lambda stored: stored)["t"]
        for shard in cut(result, cuts):
            opened.verify(opened.find_pieces(stored, shard))
            opened.read_into(stored, shard)
        assert torch.equal(opened.read(stored), tensor)
    assert torch.equal(result, tensor.to(dtype))


def compute_checksum(*parts):
    checksums = compute_checksums({index: (part, part.dtype) for index, part in enumerate(parts)}, Coordinator())
    return sum(checksums.values()) % 2**64


@SEEDED
@given(split_tensors())
def test_a_checksum_depends_on_the_values_and_their_order_but_not_on_the_split(case):
    tensor, cuts, _ = case
    assert compute_checksum(*cut(tensor, cuts)) == compute_checksum(tensor) != compute_checksum(tensor + 1)
    assert tensor.numel() == 1 or compute_checksum(tensor.view(-1).roll(1).view_as(tensor)) != compute_checksum(tensor)


def make_adapted(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 500).requires_grad_(False), nn.Linear(500, 1))


def test_frozen_weights_are_left_out_and_checked(tmp_path):
    checkpoint, (model, optimizer) = Checkpoint(tmp_path, skip_frozen=True), with_optimizer(make_adapted())
    checkpoint.restore_or_initialize({"model": model})
    train(model, optimizer)
    path = checkpoint.save({"model": model})
    assert list(load_state_dict(path)["model"]) == ["1.weight", "1.bias"]
    assert next(tmp_path.glob("ckpt-2/*/*.bin")).stat().st_size == 4 * 501
    assert_close(Checkpoint(tmp_path).restore({"model": make_adapted()})["model"].state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"2 frozen weight\(s\), such as state\['model'\]\['0.weight'\], differ"):
        Checkpoint(tmp_path).restore({"model": (other := make_adapted(1))})
    assert_close(other.state_dict(), make_adapted(1).state_dict())


def test_a_frozen_weight_that_has_changed_is_saved_from_then_on(tmp_path):
    for launch in range(3):
        checkpoint = Checkpoint(tmp_path, skip_frozen=True)
        model = checkpoint.restore_or_initialize({"model": make_adapted()})["model"]
        if launch == 0:
            model[0].bias.data += 1  # As a moving average is updated.
        checkpoint.save({"model": model})
    assert_close(model[0].bias, make_adapted()[0].bias + 1)
    assert list(load_state_dict(tmp_path)["model"]) == ["0.bias", "1.weight", "1.bias"]


def test_a_frozen_copy_of_the_model_that_is_first_seen_in_a_save_is_kept(tmp_path):
    state = {
        "model": network(),
        "average": network().requires_grad_(False),
        "base": nn.Linear(1, 1).requires_grad_(False),
    }
    saved = load_state_dict(Checkpoint(tmp_path, skip_frozen=True).save(state))
    assert [len(saved[name]) for name in state] == [4, 4, 0]


@pytest.mark.parametrize("kind", [Checkpoint, MultihostCheckpoint])
def test_a_save_reads_no_more_because_earlier_ones_were_kept(kind, monkeypatch):
    checkpoint, calls, counts = kind(f"memory://{make_token()}/run", max_to_keep=None), [], []
    for name in ("names", "read"):
        stock = getattr(Storage, name)
        monkeypatch.setattr(Storage, name, lambda *args, f=stock: (calls.append(result := f(*args)), result)[1])
    for step in range(12):
        calls.clear()
        checkpoint.save({"step": step})
        counts.append(sum(len(result) if isinstance(result, list) else 1 for result in calls))
    assert counts[-1] == counts[2]


def test_a_reader_follows_a_writer_that_retires_its_checkpoint(tmp_path, monkeypatch):
    writer, stock = run_of(tmp_path, 1, max_to_keep=1), Storage.open

    def open_late(storage, path):
        if path.startswith("ckpt-1") and path.endswith(".bin"):
            writer.save(state_at(2))
        return stock(storage, path)

    monkeypatch.setattr(Storage, "open", open_late)
    assert Checkpoint(tmp_path).restore(state_at(0))["weights"].mean() == 2


def test_the_loser_of_a_race_is_told_of_the_other_writer(tmp_path, monkeypatch):
    first, second = run_of(tmp_path, 1), Checkpoint(tmp_path)
    second.restore_dict()
    stock = os.link

    def link_late(*args):
        monkeypatch.setattr(os, "link", stock)
        first.save(state_at(2))
        stock(*args)

    monkeypatch.setattr(os, "link", link_late)
    with pytest.raises(RuntimeError, match="Another writer"):
        second.save(state_at(9))


@pytest.mark.parametrize("kind", [Checkpoint, MultihostCheckpoint])
def test_paths_hold_after_a_change_of_directory(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (checkpoint := kind("run")).save(state_at(1))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert load_state_dict(checkpoint.save(state_at(2)))["step"] == checkpoint.restore(state_at(0))["step"] == 2


def test_a_log_is_written_with_each_save_and_at_the_end_and_goes_on_after_a_restore(tmp_path):
    def read_steps():
        with (tmp_path / "log" / "version_0" / "metrics.csv").open() as file:
            return [int(row["step"]) for row in csv.DictReader(file)]

    def run(lite):
        checkpoint = Checkpoint(tmp_path / "run")
        step = checkpoint.restore_or_initialize({"step": 0})["step"]
        lite.log(f"loss {step}", 1.0, step)
        checkpoint.save({"step": step + 2})
        assert read_steps()[-1] == step
        lite.log("accuracy", 1.0, step + 1)

    for _ in range(2):
        on_cpu("2", loggers=CSVLogger(tmp_path, "log", 0)).run(run)
    assert read_steps() == [0, 1, 2, 3]
