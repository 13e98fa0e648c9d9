"""`Checkpoint` and `MultihostCheckpoint` in one process: numbering, templates, rotation and the stored format."""

import argparse
import collections
import dataclasses
import datetime
import enum
import json
import shutil
from pathlib import Path

import lightning.fabric
import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fabric_compat.checkpoint import Checkpoint, CheckpointInfo, MultihostCheckpoint, load_state_dict, safe_normpath
from fabric_compat.checkpoint.store.directory import MARKER, _compute_crc
from fabric_compat.lite._module import SavedDDP
from support.training import on_cpu


@dataclasses.dataclass(frozen=True)
class State:
    step: int


class Counter:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def numbers(folder):
    return sorted(int(path.parent.name.rpartition("-")[2]) for path in Path(folder).glob(f"*/{MARKER}"))


def saved(folder, count, **options):
    ckpt = Checkpoint(folder, **options)
    for step in range(1, count + 1):
        ckpt.save(State(step))
    return ckpt


@pytest.mark.parametrize(("path", "normal"), [(".//d", "d"), ("gs://d/", "gs://d"), ("gs://d//e/../f", "gs://d/f")])
def test_safe_normpath(path, normal):
    assert safe_normpath(path) == normal == safe_normpath(normal)


@settings(derandomize=True)
@given(st.text(), st.integers(0))
def test_the_info_of_a_path_gives_the_path_back(prefix, number):
    assert CheckpointInfo.from_path(str(CheckpointInfo(prefix, number))) == (prefix, number)


def test_nothing_is_created_until_a_save(tmp_path):
    ckpt = Checkpoint(tmp_path / "run")
    assert (ckpt.latest_checkpoint, ckpt.current_checkpoint, list(tmp_path.iterdir())) == (None, None, [])
    state = State(7)
    assert ckpt.restore_or_initialize(state) is state
    assert ckpt.latest_checkpoint == ckpt.current_checkpoint == f"{tmp_path}/run/ckpt-1"
    assert ckpt.save(State(8)) == f"{tmp_path}/run/ckpt-2"
    assert Checkpoint(tmp_path / "run").restore_or_initialize(State(0)) == State(8)


def test_readers_need_no_template_and_no_side_state(tmp_path):
    ckpt = saved(tmp_path, 2, side_state={"counter": Counter(3)}, checkpoint_name="best [1]")
    assert ckpt.current_checkpoint == f"{tmp_path}/best [1]-2"
    assert Checkpoint(tmp_path, checkpoint_name="best [1]").restore_dict() == {"step": 2}
    assert load_state_dict(tmp_path, checkpoint_name="best [1]") == {"step": 2}
    assert load_state_dict(f"{tmp_path}/best [1]-1") == {"step": 1}


def test_what_is_not_there(tmp_path):
    for call in (Checkpoint(tmp_path).restore_dict, lambda: load_state_dict(tmp_path)):
        with pytest.raises(FileNotFoundError, match=f"No checkpoint found at {tmp_path}"):
            call()
    for name in (f"{tmp_path}/ckpt-9", "nothing"):
        with pytest.raises(FileNotFoundError, match=f"Checkpoint {name} does not exist"):
            saved(tmp_path / name[-1], 1).restore(State(0), name)


def test_side_state_is_rewound_in_place_but_not_by_load_state(tmp_path):
    side = {"counter": Counter(1), "seen": [1], "table": {"a": 1}, "total": torch.ones(2)}
    ckpt = saved(tmp_path, 2, side_state=side)
    for restore in (lambda: ckpt.restore(State(0)), ckpt.restore_dict):
        side["counter"].value, side["table"]["b"] = 5, 2
        side["seen"].append(2), side["total"].zero_()
        assert ckpt.load_state(State(0), f"{tmp_path}/ckpt-1") == State(1)
        assert (side["counter"].value, ckpt.current_checkpoint) == (5, f"{tmp_path}/ckpt-2")
        restore()
        assert [side["counter"].value, side["seen"], side["table"], side["total"].sum()] == [1, [1], {"a": 1}, 2]
    with pytest.raises(ValueError, match=r"^Missing field 'other'"):
        Checkpoint(tmp_path, {"other": Counter()}).restore_dict()


def training_state(width=3, lr=0.1):
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"counter": Counter(), "scheduler": scheduler, "model": model, "optimizer": optimizer, "ema": torch.zeros(2)}


def stepped(state):
    state["optimizer"].zero_grad()
    state["model"](torch.eye(2)).pow(3).sum().backward()
    state["optimizer"].step(), state["scheduler"].step()
    state["counter"].value += 1
    state["ema"] += 1
    return state


def contents(state):
    whole = {name: getattr(part, "state_dict", lambda part=part: part)() for name, part in state.items()}
    return repr(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("ema"), r"^Unknown field 'ema'"),
        (lambda state: state.update(more=1), r"^Missing field 'more'"),
        (lambda state: state["model"].append(nn.Linear(1, 1)), r"^Missing field '2.weight', '2.bias'"),
        (
            lambda state: state.update(training_state(4)),
            r"\['0.weight'\] has the shape \(4, 2\), but was saved with \(3",
        ),
        (lambda state: state.update(ema=torch.zeros(3)), r"state\['ema'\] has the shape \(3,\)"),
        (lambda state: state.update(optimizer=training_state(4)["optimizer"]), r"\['exp_avg'\] has the shape"),
        (lambda state: state["optimizer"].add_param_group({"params": torch.ones(1)}), r"groups of \[4, 1\]"),
        (
            lambda state: state.update(optimizer=torch.optim.SGD(state["model"].parameters())),
            "SGD, but was saved from Adam",
        ),
        (
            lambda state: state.update(scheduler=torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)),
            "from MultiStepLR",
        ),
    ],
)
def test_a_template_that_does_not_fit_is_refused_before_anything_changes(tmp_path, change, message):
    Checkpoint(tmp_path).save(stepped(training_state()))
    change(template := training_state(lr=0.5))
    before, ckpt = contents(template), Checkpoint(tmp_path)
    with pytest.raises(ValueError, match=message):
        ckpt.restore(template)
    assert (contents(template), ckpt.current_checkpoint) == (before, None)


def test_an_object_that_refuses_its_state_leaves_the_others_as_they_were(tmp_path):
    Checkpoint(tmp_path).save({**stepped(training_state()), "scaler": torch.amp.GradScaler("cpu", enabled=False)})
    template = {**training_state(), "scaler": torch.amp.GradScaler("cpu")}
    before = contents(template)
    with pytest.raises(RuntimeError, match="empty"):
        Checkpoint(tmp_path).restore(template)
    assert contents(template) == before


def test_a_fresh_optimizer_continues_as_the_old_one(tmp_path):
    first = stepped(training_state())
    Checkpoint(tmp_path).save(first)
    second = Checkpoint(tmp_path).restore(training_state(lr=0.5))
    for _ in range(3):
        assert_close(stepped(first)["model"].state_dict(), stepped(second)["model"].state_dict(), rtol=0, atol=0)
    assert contents(first) == contents(second)


def test_an_idle_weight_keeps_moving_where_zero_grad_leaves_zeros(tmp_path):
    def start():
        model = nn.ParameterList([torch.ones(1), torch.ones(1), torch.ones(1)])
        model[2].requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def step(state, used):
        state["optimizer"].zero_grad(set_to_none=False)
        state["model"][used].sum().backward()
        state["optimizer"].step()
        return [weight.item() for weight in state["model"]]

    step(first := start(), 0)
    Checkpoint(tmp_path).save(first)
    assert step(Checkpoint(tmp_path).restore(start()), 1) == step(first, 1)


@pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")
@pytest.mark.parametrize("release", ["1.6", "1.7", "2", None])
def test_wrappers_are_stored_as_what_they_wrap(tmp_path, release):
    def wrapped():
        state = training_state()
        owner = lightning.fabric.Fabric(accelerator="cpu") if release is None else on_cpu(release)
        state["model"], state["optimizer"] = owner.setup(state["model"], state["optimizer"])
        return state

    Checkpoint(tmp_path / "a").save(first := stepped(wrapped()))
    Checkpoint(tmp_path / "b").save(Checkpoint(tmp_path / "a").restore(training_state()))
    second = Checkpoint(tmp_path / "b").restore(wrapped())
    assert_close(list(stepped(second)["model"].parameters()), list(stepped(first)["model"].parameters()))


def test_a_metric_keeps_what_it_has_counted(tmp_path):
    def metrics():
        return torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])

    (first := metrics()).update(torch.tensor([1.0, 2.0]))
    Checkpoint(tmp_path).save({"metrics": first})
    (second := Checkpoint(tmp_path).restore({"metrics": metrics()})["metrics"]).update(torch.tensor([6.0]))
    assert_close(second.compute(), {"MeanMetric": torch.tensor(3.0), "CatMetric": torch.tensor([1.0, 2.0, 6.0])})


def test_metrics_inside_a_module_and_wrapped_ones_keep_their_counts(tmp_path):
    def model():
        wrapped = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        return nn.ModuleDict({"extremes": wrapped, "running": torchmetrics.aggregation.RunningMean(2)})

    def results(model, *values):
        return [
            [(metric.update(torch.tensor(value)), metric.compute())[1] for metric in model.values()] for value in values
        ]

    results(first := model(), 9.0, 1.0, 2.0)
    Checkpoint(tmp_path).save({"model": first})
    assert_close(results(Checkpoint(tmp_path).restore({"model": model()})["model"], 3.0), results(first, 3.0))


def test_tensors_in_a_list_are_filled_in_place_and_a_history_may_grow(tmp_path):
    mode = enum.Enum("Mode", "warm cold")
    Checkpoint(tmp_path).save(
        {"weights": [torch.ones(2)], "log": [torch.ones(1)] * 2, "by": {"a": [1]}, "mode": mode.cold}
    )
    weight = torch.zeros(2, requires_grad=True)
    template = {"weights": [weight], "log": [torch.zeros(1)], "by": collections.defaultdict(list), "mode": mode.warm}
    state = Checkpoint(tmp_path).restore(template)
    assert state["weights"][0] is weight
    assert [weight.sum(), state["log"], state["by"]["a"], state["by"]["b"], state["mode"]] == [
        2,
        [1, 1],
        [1],
        [],
        mode.cold,
    ]
    with pytest.raises(ValueError, match=r"state\['weights'\]\[0\] has the shape"):
        Checkpoint(tmp_path).restore({**template, "weights": [torch.zeros(7)]})


def test_one_tensor_in_two_fields_does_not_merge_them(tmp_path):
    Checkpoint(tmp_path).save({"a": torch.ones(1), "b": torch.full((1,), 2.0)})
    assert Checkpoint(tmp_path).restore(dict.fromkeys("ab", torch.zeros(1))) == {"a": 1, "b": 2}


KEYS = st.text() | st.integers() | st.tuples(st.integers(), st.booleans()) | st.none()
PLAIN = st.recursive(
    KEYS | st.floats(allow_nan=False) | st.binary() | st.datetimes() | st.timedeltas() | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(PLAIN)
def test_plain_values_come_back_equal(tmp_path_factory, value):
    Checkpoint(folder := tmp_path_factory.mktemp("plain")).save({"value": value})
    assert Checkpoint(folder).restore({"value": None}) == {"value": value}


@pytest.mark.parametrize(
    "value",
    [
        *(torch.ones(2, 3).to(dtype).T for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2)),
        *(torch.tensor(3), torch.zeros(0, 2), torch.arange(9)[2::3], torch.ones(1).expand(3), torch.eye(2).to_sparse()),
        *(
            np.arange(6.0).reshape(2, 3).T,
            np.float32(1.5),
            np.float64(2),
            np.array(["a", "bc"]),
            np.array(4),
            np.bool_(1),
        ),
        *(collections.Counter("aab"), collections.deque([1], 3), argparse.Namespace(lr=0.1), Path("a"), float("inf")),
        *(torch.float16, torch.device("cpu"), torch.Size([1]), 2**80, 1j, datetime.timedelta(1), [torch.ones(1)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_keeps_its_type(tmp_path, value):
    Checkpoint(tmp_path).save({"value": value})
    loaded = load_state_dict(tmp_path)["value"]
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))


def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path):
    (loop := []).append(loop)
    for value, place in [({"a": [object()]}, r"state\['a'\]\[0\]"), (5, "state"), ({"a": loop}, r"state\['a'\]")]:
        with pytest.raises(TypeError, match=f"Cannot serialize {place}"):
            Checkpoint(tmp_path).restore_or_initialize(value)
    with pytest.raises(TypeError, match=r"serialize side_state\['data'\].*not its iterator"):
        Checkpoint(tmp_path, {"data": iter([1])})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "option", [{"max_to_keep": 0}, {"keep_best": -1}, {"best_mode": "low"}, {"checkpoint_name": "a/b"}]
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Checkpoint(tmp_path, **option)


def test_rotation_deletes_only_what_we_wrote(tmp_path):
    ckpt = saved(tmp_path, 1, max_to_keep=2)
    foreign = [tmp_path / name for name in ("ckpt-1/notes.txt", "ckpt-9/model.pt", "ckpt-old/a", "ckpt-7", "other-1/a")]
    for path in foreign:
        path.parent.mkdir(exist_ok=True), path.touch()
    for step in (2, 3, 4):
        ckpt.save(State(step))
    assert numbers(tmp_path) == [3, 4]
    assert all(path.exists() for path in foreign)
    assert len(list(tmp_path.rglob("rank-*"))) == 4


def test_a_rewind_overwrites_and_drops_the_later_ones(tmp_path):
    ckpt = saved(tmp_path, 5)
    assert ckpt.restore(State(0), f"{tmp_path}/ckpt-1") == State(1)
    assert (ckpt.current_checkpoint, ckpt.latest_checkpoint) == (f"{tmp_path}/ckpt-1", f"{tmp_path}/ckpt-5")
    assert ckpt.save(State(20)) == ckpt.current_checkpoint == ckpt.latest_checkpoint == f"{tmp_path}/ckpt-2"
    assert (sorted(path.name for path in tmp_path.iterdir()), ckpt.restore_dict()) == (
        ["ckpt-1", "ckpt-2"],
        {"step": 20},
    )


def test_a_run_can_start_from_the_checkpoint_of_another(tmp_path):
    source, ckpt = saved(tmp_path / "a", 3).current_checkpoint, Checkpoint(tmp_path / "b")
    assert ckpt.save(ckpt.restore(State(0), source)) == f"{tmp_path}/b/ckpt-1"


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_across_a_restart(tmp_path, mode, best):
    for step, metric in enumerate([float("nan"), 0.1, 0.1, torch.tensor(0.9), None, 0.5], 1):
        ckpt = Checkpoint(tmp_path, max_to_keep=1, keep_best=1, best_mode=mode)
        if step > 1:
            ckpt.restore_dict()
        ckpt.save(State(step), metric=metric)
    assert (numbers(tmp_path), ckpt.best_checkpoint) == ([best, 6], f"{tmp_path}/ckpt-{best}")


def hosts(base, count=2, **options):
    return [MultihostCheckpoint(base, host_id=host, **options) for host in range(count)]


def test_hosts_resume_from_what_all_have_committed(tmp_path):
    first, second = hosts(base := tmp_path / "run", max_to_keep=2)
    assert first.get_latest_checkpoint_to_restore_from() is None
    for host in (first, second):
        host.restore_or_initialize(State(1))
    for step in range(2, 7):
        first.save(State(step))
        if step == 2:
            second.save(State(step))
    (tmp_path / "run-old").mkdir()
    for index, host in enumerate(hosts(base)):
        assert host.get_latest_checkpoint_to_restore_from() == f"{base}-{index}/ckpt-2"
        assert host.restore_or_initialize(State(0)) == State(2)
    assert numbers(f"{base}-0") == [2, 5, 6]


def test_hosts_never_mix_two_timelines(tmp_path):
    def restart():
        both = hosts(tmp_path / "run", max_to_keep=2)
        assert [checkpoint.restore_or_initialize(State(0)) for checkpoint in both] == [State(0)] * 2
        return both

    for turn in range(3):  # Each time one host gets ahead, and is killed before the other saves.
        ahead = restart()[turn % 2]
        for step in range(1, 5):
            ahead.save(State(10 * turn + step))
    both = restart()
    for checkpoint in both:
        checkpoint.save(State(99))
    assert [host.restore(State(0)) for host in hosts(tmp_path / "run")] == [State(99)] * 2


def test_a_host_that_has_lost_its_folder_stops_them_all(tmp_path):
    both = hosts(base := tmp_path / "run", num_hosts=2)
    for step, part in ((step, host) for step in (1, 2) for host in both):
        part.save(State(step))
    shutil.rmtree(f"{base}-1")
    for host in hosts(base):
        assert host.get_latest_checkpoint_to_restore_from() is None
        with pytest.raises(RuntimeError, match="host 0: 2, host 1: none"):
            host.restore_or_initialize(State(0))


def test_hosts_fall_back_together_from_a_truncated_file(tmp_path):
    for host in hosts(base := tmp_path / "run"):
        host.save(State(1)), host.save(State(2))
    next(tmp_path.glob("run-1/ckpt-2/*/rank-0.json")).write_text("{")
    for host in hosts(base):
        with pytest.warns(RuntimeWarning, match="Falling back"):
            assert host.restore(State(0)) == State(1)


def test_hosts_need_two_checkpoints_and_their_old_number(tmp_path):
    with pytest.raises(ValueError, match="max_to_keep=1"):
        MultihostCheckpoint(tmp_path, max_to_keep=1)
    MultihostCheckpoint(tmp_path / "run", num_hosts=2).save(State(1))
    with pytest.raises(RuntimeError, match="saved by 2 hosts, not 3"):
        MultihostCheckpoint(tmp_path / "run", num_hosts=3).restore(State(0))


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    saved(tmp_path, 2)
    fields = json.loads((marker := tmp_path / "ckpt-2" / MARKER).read_text()) | {"format": 3}
    del fields["crc"]
    marker.write_text(json.dumps({**fields, "crc": _compute_crc(fields)}))
    with pytest.raises(ValueError, match=r"format 3\. Upgrade"):
        Checkpoint(tmp_path).restore_dict()


def test_a_model_that_was_unpickled_with_its_ddp_wrapper_keeps_the_released_keys(tmp_path):
    model = SavedDDP()
    model.module = nn.Linear(1, 1)
    Checkpoint(tmp_path).save({"model": model})
    assert list(load_state_dict(tmp_path)["model"]) == ["module.weight", "module.bias"]


def test_a_wrapper_of_a_loader_keeps_its_own_state(tmp_path):
    saved, restored = Counter(3), Counter()
    saved._loader = restored._loader = torch.utils.data.DataLoader(range(4))
    Checkpoint(tmp_path, {"data": saved}).save({})
    Checkpoint(tmp_path, {"data": restored}).restore({})
    assert (type(restored), restored.value) == (Counter, 3)
