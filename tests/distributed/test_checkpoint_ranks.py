"""`Checkpoint` on real ranks, under each strategy."""

import errno
import os
import random
import signal
import sys
import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from fabric_compat.checkpoint import Checkpoint, MultihostCheckpoint, load_state_dict
from fabric_compat.checkpoint.store import storage as _storage
from oracle import STEPS, PlainTorch, adam, distance, net_with, train
from support import PROGRAMS, execute
from support.engines import OTHER_START, START, make_strategy, run_under, set_up
from support.errors import describe_error

pytestmark = pytest.mark.deepspeed

ENGINES = ("ddp", "ddp_sharded", "fsdp_object", "stock_fsdp", "fsdp2", "zero1", "zero2", "zero3")
CROSSING = ("ddp", "fsdp_object", "fsdp2", "zero3")


def with_fsdp2(lite, start):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    net = fully_shard(net_with(start), mesh=init_device_mesh("cpu", (lite.world_size,)))
    return net, adam(net)


def with_stock_fsdp(lite, start):
    from torch.distributed.fsdp import FullyShardedDataParallel

    net = FullyShardedDataParallel(net_with(start), device_id=torch.device("cpu"), use_orig_params=True)
    return net, adam(net)


BY_HAND = {"fsdp2": with_fsdp2, "stock_fsdp": with_stock_fsdp}


def under(engine, function, *args, precision="32"):
    """Return `function(lite, engine, *args)`."""
    return run_under(
        "ddp" if engine in BY_HAND else make_strategy(engine), function, engine, *args, precision=precision
    )


def under_ddp(function, *args):
    return run_under("ddp", function, *args)


def state_of(lite, engine, start):
    return dict(zip(("model", "optimizer"), BY_HAND.get(engine, set_up)(lite, start), strict=True))


def trained(lite, engine, state, steps):
    """The weights, as a checkpoint has them."""
    owner = PlainTorch() if engine in BY_HAND else lite
    if owner is not lite:
        owner.global_rank, owner.world_size = lite.global_rank, lite.world_size
    train(owner, state["model"], state["optimizer"], steps)
    folder = lite.broadcast(f"weights-{os.urandom(8).hex()}")
    Checkpoint(folder).save({"model": state["model"]})
    return load_state_dict(folder)["model"]


def resume(lite, engine, folder):
    """Returns the distance from the run that was not interrupted, and leaves its checkpoint in `folder`."""
    first, ckpt = state_of(lite, engine, START), Checkpoint(folder)
    trained(lite, engine, first, range(2))
    ckpt.save(first, blocking=False)
    uninterrupted = trained(lite, engine, first, range(2, STEPS))
    ckpt.wait()
    second = Checkpoint(folder).restore(state_of(lite, engine, OTHER_START))
    return distance(trained(lite, engine, second, range(2, STEPS)), uninterrupted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def resumed(ranks, folder):
    """Runs `resume` once for an engine and a precision, in `folder / "ENGINE-PRECISION"`."""

    @cache
    def run_once(engine, precision):
        return ranks(2).run(under, engine, resume, folder / f"{engine}-{precision}", precision=precision)

    return run_once


@pytest.mark.parametrize(
    ("engine", "precision"), [*((engine, "32") for engine in ENGINES), ("zero3", "bf16"), ("ddp", "bf16")]
)
def test_a_resumed_run_is_exact(resumed, engine, precision):
    assert resumed(engine, precision) == [0, 0]


_net = net_with(START)


EXPECTED = train(PlainTorch(), _net, adam(_net))


def continue_from(lite, engine, folder):
    """Returns the distance from plain torch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = Checkpoint(folder).restore(state_of(lite, engine, OTHER_START))
    return distance(trained(lite, engine, state, range(2, STEPS)), EXPECTED)


@pytest.mark.parametrize("source", CROSSING)
@pytest.mark.parametrize("engine", CROSSING)
def test_a_run_continues_under_another_strategy(ranks, resumed, folder, engine, source):
    resumed(source, "32")
    assert max(ranks(2).run(under, engine, continue_from, folder / f"{source}-32")) <= 1e-6


OTHER_COUNTS = [1, pytest.param(4, marks=pytest.mark.full)]


@pytest.mark.parametrize(
    ("engine", "source"), [*(("ddp", source) for source in ENGINES), ("fsdp2", "fsdp2"), ("zero3", "zero3")]
)
@pytest.mark.parametrize("count", OTHER_COUNTS)
def test_a_run_continues_on_another_number_of_processes(ranks, resumed, folder, count, engine, source):
    resumed(source, "32")
    assert max(ranks(count).run(under, engine, continue_from, folder / f"{source}-32")) <= 1e-6


@pytest.mark.parametrize("engine", [engine for engine in ENGINES if engine != "ddp"])
def test_a_sharded_tensor_is_written_once_and_by_the_rank_that_holds_it(resumed, folder, engine):
    resumed(engine, "32"), resumed("ddp", "32")
    sizes = [path.stat().st_size for path in sorted(folder.glob(f"{engine}-32/*/*/*.bin"))]
    whole = next(folder.glob("ddp-32/*/*/rank-0.bin")).stat().st_size
    # Where only the optimizer is sharded, each rank also writes its small weights.
    limit = 0.65 if "fsdp" in engine or engine == "zero3" else 0.8
    assert len(sizes) == 2
    assert all(0.35 * whole < size < limit * whole for size in sizes)


def rewind_after_evaluating(lite, engine, folder):
    """A forward pass without a backward pass leaves full weights gathered, which must not outlive a restore."""
    state, ckpt, inputs = state_of(lite, engine, START), Checkpoint(folder), torch.ones(2, 7)
    trained(lite, engine, state, range(2))
    with torch.no_grad():
        expected = state["model"](inputs)
    ckpt.save(state)
    uninterrupted = trained(lite, engine, state, range(2, STEPS))
    with torch.no_grad():
        state["model"](inputs)
        ckpt.restore(state)
        assert torch.equal(state["model"](inputs), expected)
    return distance(trained(lite, engine, state, range(2, STEPS)), uninterrupted)


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_a_live_run_is_rewound_in_place(ranks, tmp_path, engine):
    assert ranks(2).run(under, engine, rewind_after_evaluating, tmp_path) == [0, 0]


class Tuned(torch.nn.Module):
    """Has a frozen layer, a batch norm and, if asked, a layer that saves in a way of its own."""

    def __init__(self, has_hook):
        super().__init__()
        self.base = torch.nn.Linear(7, 13).requires_grad_(False)
        self.norm, self.head = torch.nn.BatchNorm1d(13, affine=False), torch.nn.Linear(13, 3)
        self.register_buffer("seen", torch.tensor(0))
        if has_hook:
            self.head.register_state_dict_post_hook(lambda _, state, prefix, __: None)

    def forward(self, inputs):
        self.seen += 1
        return self.head(self.norm(self.base(inputs)))


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    TUNED_START = Tuned(False).state_dict()


def tune(lite, engine, folder, has_hook, steps):
    (net := Tuned(has_hook)).load_state_dict(TUNED_START)
    model, optimizer = lite.setup(net, torch.optim.Adam(net.head.parameters()))
    ckpt = Checkpoint(folder, skip_frozen=True)
    ckpt.restore_or_initialize(state := {"model": model, "optimizer": optimizer})
    weights = train(lite, model, optimizer, steps)
    ckpt.save(state)
    return {key: value.tolist() for key, value in weights.items()}


@pytest.mark.parametrize("has_hook", [False, True], ids=["in shards", "gathered"])
@pytest.mark.parametrize("engine", ["fsdp_object", "zero3"])
def test_frozen_shards_are_left_out_and_checked_under_any_strategy(ranks, tmp_path, engine, has_hook):
    def run(engine, folder, steps):
        return ranks(2).run(under, engine, tune, tmp_path / folder, has_hook, steps)[0]

    whole = run(engine, "whole", range(STEPS))
    run(engine, "cut", range(2))
    assert run(engine, "cut", range(2, STEPS)) == whole
    assert not any(key.startswith("base") for key in load_state_dict(tmp_path / "cut")["model"])
    assert run("ddp", "cut", ()) == whole


def skip_frozen_weights_of_one_rank(lite, folder):
    state = {"teacher": torch.nn.Linear(1, 1).requires_grad_(False) if lite.is_global_zero else None, "step": 3}
    (ckpt := Checkpoint(folder, skip_frozen=True)).save(state)
    return ckpt.restore({**state, "step": 0})["step"]


def test_the_ranks_may_have_different_frozen_models(ranks, tmp_path):
    assert ranks(2).run(under_ddp, skip_frozen_weights_of_one_rank, tmp_path) == [3, 3]


def save_on_each_host(lite, engine, folder):
    state = state_of(lite, engine, START)
    weights = trained(lite, engine, state, range(2))
    saved = load_state_dict(MultihostCheckpoint(folder / "run").save(state))
    return distance(saved["model"], weights), len(saved["optimizer"]["state"])


@pytest.mark.parametrize("engine", ["ddp_sharded", "fsdp_object", "zero3"])
def test_each_host_of_a_multihost_checkpoint_holds_the_whole_state(ranks, tmp_path, engine):
    assert ranks(2).run(under, engine, save_on_each_host, tmp_path) == [(0, 7)] * 2


def own_values(lite, folder):
    """Each rank gets back its own random state, side state, small values and counts."""
    import torchmetrics

    rank, side = lite.global_rank, {"large": torch.zeros(10**5)}
    torch.manual_seed(rank), side["large"].fill_(rank), (total := torchmetrics.SumMetric()).update(rank)
    loader = lite.setup_dataloaders(torch.utils.data.DataLoader(range(8)))
    ckpt = Checkpoint(folder, {**side, "data": loader})
    next(batches := iter(loader))
    ckpt.save({"rank": rank, "loss": torch.tensor(rank), "total": total, "large": torch.full((10**5,), rank)})
    draw = torch.rand(()).item()
    side["large"].fill_(9), next(batches)
    state = ckpt.restore({"rank": 9, "loss": torch.tensor(9), "total": torchmetrics.SumMetric(), "large": None})
    own = [state["rank"], state["loss"], state["total"].sum_value, side["large"][0]]
    return [torch.rand(()).item() == draw, *map(int, own), int(state["large"][0]), int(next(batches))]


def test_each_rank_gets_its_own_values_back(ranks, tmp_path):
    assert ranks(2).run(under_ddp, own_values, tmp_path) == [[True, 0, 0, 0, 0, 0, 2], [True, 1, 1, 1, 1, 1, 3]]


def own_values_elsewhere(lite, folder):
    import torchmetrics

    loader = lite.setup_dataloaders(torch.utils.data.DataLoader(range(8)))
    with warnings.catch_warnings(record=True) as caught:
        template = {"rank": 9, "loss": torch.tensor(9), "total": torchmetrics.SumMetric(), "large": None}
        Checkpoint(folder, {"data": loader}).restore(template)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("count", OTHER_COUNTS)
def test_what_another_number_of_processes_cannot_restore_is_reported(ranks, tmp_path, count):
    ranks(2).run(under_ddp, own_values, tmp_path)
    report = ranks(count).run(under_ddp, own_values_elsewhere, tmp_path)[0]
    assert report.endswith(f"Not restored: the random state, since it was saved on 2 process(es), not {count}.")


def large_tensors(lite):
    """Returns what each rank gets back, and how many of the three tensors each has written."""
    state = {"equal": torch.ones(10**5), "uneven": [torch.ones(10**5 + lite.global_rank)]}
    Checkpoint("large").save({**state, "one rank's": torch.ones(10**5) if lite.global_rank else None})
    sizes = [
        int(tensor.sum())
        for tensor in Checkpoint("large").restore({"equal": None, "uneven": [], "one rank's": None})["uneven"]
    ]
    return [*sizes, next(Path("large").rglob(f"rank-{lite.global_rank}.bin")).stat().st_size // 400_000]


def test_a_large_tensor_is_written_by_rank_1_only_if_it_differs(ranks):
    assert ranks(2).run(under_ddp, large_tensors) == [[100_000, 2], [100_001, 2]]


def full_disk_on_rank_1(lite):
    ckpt = Checkpoint("full")
    ckpt.save({"step": 1})
    fault = mock.patch.object(_storage.Storage, "write", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with fault if lite.global_rank == 1 else nullcontext():
        errors = [describe_error(lambda: ckpt.save({"step": 2}), OSError)]
        ckpt.save({"step": 2}, blocking=False)
        errors.append(describe_error(ckpt.wait, OSError))
    return [*errors, ckpt.save({"step": 2})]


def test_a_full_disk_on_one_rank_raises_on_all_and_the_number_is_reused(ranks):
    error = "OSError: [Errno 28] No space left on device"
    assert ranks(2).run(under_ddp, full_disk_on_rank_1) == [[error, error, "full/ckpt-2"]] * 2


def bad_state_on_rank_1(lite):
    return describe_error(lambda: Checkpoint("bad").save({"a": object() if lite.global_rank else 1}))


def folders_that_are_not_shared(lite):
    return describe_error(lambda: Checkpoint(f"local-{lite.global_rank}").save({}))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(bad_state_on_rank_1, "TypeError: Cannot serialize"), (folders_that_are_not_shared, "all machines share")],
)
def test_an_error_reaches_every_rank(ranks, mistake, message):
    assert [message in error for error in ranks(2).run(under_ddp, mistake)] == [True, True]


def damage_on_rank_1(lite):
    ckpt = Checkpoint("damaged")
    ckpt.save({"step": torch.tensor(1)}), ckpt.save({"step": torch.tensor(2)})
    if lite.is_global_zero:
        path = next(Path("damaged").glob("ckpt-2/*/rank-1.bin"))
        path.write_bytes(bytes(path.stat().st_size))
    lite.barrier()
    return int(ckpt.restore({"step": torch.tensor(0)})["step"])


def test_all_ranks_fall_back_from_damage_that_one_finds(ranks):
    assert ranks(2).run(under_ddp, damage_on_rank_1) == [1, 1]


def save_on_rank_0(lite):
    ckpt = Checkpoint("alone")
    message = describe_error(lambda: ckpt.save({})) if lite.is_global_zero else None
    lite.barrier()
    return message


def test_a_save_on_one_rank_is_an_error(ranks):
    assert "`Checkpoint.save` needs every rank" in ranks(2).run(under_ddp, save_on_rank_0)[0]


def hosts(lite):
    ckpt = MultihostCheckpoint("hosts")
    for step in range(1, 3 + lite.global_rank):
        ckpt.save({"step": step})
    lite.barrier()
    return [ckpt.current_checkpoint, MultihostCheckpoint("hosts").restore_dict()["step"]]


def test_hosts_take_their_ids_from_the_group_and_wait_for_nobody(ranks):
    assert ranks(2).run(under_ddp, hosts) == [["hosts-0/ckpt-2", 2], ["hosts-1/ckpt-3", 2]]


def preemption(lite):
    steps = []
    for number, victim in ((signal.SIGUSR1, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 0)):
        ckpt = Checkpoint(folder := f"preempted-{number}-{victim}", preemptible=True)
        for step in range(9):
            if (step, lite.global_rank) == (3, victim):
                signal.raise_signal(number)
            if ckpt.save_if_preempted({"step": step}):
                break
        steps.append([step, load_state_dict(folder)["step"]])
    return steps


def test_a_signal_to_one_rank_makes_all_save_at_that_step(ranks):
    assert ranks(2).run(under_ddp, preemption) == [[[3, 3]] * 3] * 2


def job(folder, *point):
    return execute([sys.executable, PROGRAMS / "killed.py", "run", *point], folder)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    return job(tmp_path_factory.mktemp("whole")).result


@pytest.mark.parametrize(
    "seed", [seed if seed < 1 else pytest.param(seed, marks=pytest.mark.full) for seed in range(50)]
)
def test_a_killed_job_ends_with_the_same_weights(tmp_path, uninterrupted, seed):
    victim = int(seed % 3 == 1)
    # The number of file operations varies by a few between runs, so the very last ones may never come.
    point = random.Random(seed).randrange(uninterrupted["events"][victim] - 6)
    killed = job(tmp_path, point, victim)
    assert "was killed by SIGKILL" in killed.stderr
    resumed = job(tmp_path).result
    assert resumed["weights"] == uninterrupted["weights"]
    assert resumed["resumed at"] > 0 or point < uninterrupted["events"][victim] / 2
