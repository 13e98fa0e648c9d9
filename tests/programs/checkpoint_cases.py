"""`Checkpoint` on real ranks: `checkpoint_cases.py DEVICES ENGINE:CASE...`. All share one launch and one folder."""

import errno
import os
import signal
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from engine_cases import ENGINES, OTHER_START, START, Runner, main, set_up
from oracle import STEPS, PlainTorch, adam, distance, net_with, train

from fabric_compat.checkpoint import Checkpoint, MultihostCheckpoint, load_state_dict
from fabric_compat.checkpoint.store import storage as _storage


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


def state_of(lite, start):
    return dict(zip(("model", "optimizer"), BY_HAND.get(lite.engine, set_up)(lite, start), strict=True))


def trained(lite, state, steps):
    """The weights, as a checkpoint has them."""
    owner = PlainTorch() if lite.engine in BY_HAND else lite
    if owner is not lite:
        owner.global_rank, owner.world_size = lite.global_rank, lite.world_size
    train(owner, state["model"], state["optimizer"], steps)
    folder = lite.broadcast(f"weights-{os.urandom(8).hex()}")
    Checkpoint(folder).save({"model": state["model"]})
    return load_state_dict(folder)["model"]


def resume(lite):
    """The distance from the run that was not interrupted. It leaves a checkpoint for `continuing`."""
    first, ckpt = state_of(lite, START), Checkpoint(folder := f"{lite.engine}-{lite.precision_name}")
    trained(lite, first, range(2))
    ckpt.save(first, blocking=False)
    uninterrupted = trained(lite, first, range(2, STEPS))
    ckpt.wait()
    return distance(
        trained(lite, Checkpoint(folder).restore(state_of(lite, OTHER_START)), range(2, STEPS)), uninterrupted
    )


def gathered(lite, value):
    values = [None] * lite.world_size
    torch.distributed.all_gather_object(values, value)
    return values


def own_values(lite):
    """Each rank gets back its own random state, side state, small values and counts."""
    import torchmetrics

    rank, side = lite.global_rank, {"large": torch.zeros(10**5)}
    torch.manual_seed(rank), side["large"].fill_(rank), (total := torchmetrics.SumMetric()).update(rank)
    loader = lite.setup_dataloaders(torch.utils.data.DataLoader(range(8)))
    ckpt = Checkpoint("own", {**side, "data": loader})
    next(batches := iter(loader))
    ckpt.save({"rank": rank, "loss": torch.tensor(rank), "total": total, "large": torch.full((10**5,), rank)})
    draw = torch.rand(()).item()
    side["large"].fill_(9), next(batches)
    state = ckpt.restore({"rank": 9, "loss": torch.tensor(9), "total": torchmetrics.SumMetric(), "large": None})
    own = [state["rank"], state["loss"], state["total"].sum_value, side["large"][0]]
    return gathered(lite, [torch.rand(()).item() == draw, *map(int, own), int(state["large"][0]), int(next(batches))])


def large_tensors(lite):
    """Returns what each rank gets back, and how many of the three tensors each has written."""
    state = {"equal": torch.ones(10**5), "uneven": [torch.ones(10**5 + lite.global_rank)]}
    Checkpoint("large").save({**state, "one rank's": torch.ones(10**5) if lite.global_rank else None})
    sizes = [
        int(each.sum())
        for each in Checkpoint("large").restore({"equal": None, "uneven": [], "one rank's": None})["uneven"]
    ]
    return gathered(lite, [*sizes, next(Path("large").rglob(f"rank-{lite.global_rank}.bin")).stat().st_size // 400_000])


def own_values_elsewhere(lite):
    import torchmetrics

    loader = lite.setup_dataloaders(torch.utils.data.DataLoader(range(8)))
    with warnings.catch_warnings(record=True) as caught:
        template = {"rank": 9, "loss": torch.tensor(9), "total": torchmetrics.SumMetric(), "large": None}
        Checkpoint("own", {"data": loader}).restore(template)
    return " ".join(str(each.message) for each in caught)


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def full_disk_on_rank_1(lite):
    ckpt = Checkpoint("full")
    ckpt.save({"step": 1})
    fault = mock.patch.object(_storage.Storage, "write", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with fault if lite.global_rank == 1 else nullcontext():
        errors = [error_of(lambda: ckpt.save({"step": 2}))]
        ckpt.save({"step": 2}, blocking=False)
        errors.append(error_of(ckpt.wait))
    return gathered(lite, [*errors, ckpt.save({"step": 2})])


def bad_state_on_rank_1(lite):
    return gathered(lite, error_of(lambda: Checkpoint("bad").save({"a": object() if lite.global_rank else 1})))


def damage_on_rank_1(lite):
    ckpt = Checkpoint("damaged")
    ckpt.save({"step": torch.tensor(1)}), ckpt.save({"step": torch.tensor(2)})
    if lite.is_global_zero:
        path = next(Path("damaged").glob("ckpt-2/*/rank-1.bin"))
        path.write_bytes(bytes(path.stat().st_size))
    lite.barrier()
    return gathered(lite, int(ckpt.restore({"step": torch.tensor(0)})["step"]))


def folders_that_are_not_shared(lite):
    return gathered(lite, error_of(lambda: Checkpoint(f"local-{lite.global_rank}").save({})))


def save_on_rank_0(lite):
    ckpt = Checkpoint("alone")
    message = error_of(lambda: ckpt.save({})) if lite.is_global_zero else None
    lite.barrier()
    return message


def hosts(lite):
    ckpt = MultihostCheckpoint("hosts")
    for step in range(1, 3 + lite.global_rank):
        ckpt.save({"step": step})
    lite.barrier()
    return gathered(lite, [ckpt.current_checkpoint, MultihostCheckpoint("hosts").restore_dict()["step"]])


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
    return gathered(lite, steps)


_net = net_with(START)
EXPECTED = train(PlainTorch(), _net, adam(_net))


def continuing(source):
    def case(lite):
        """The distance from plain torch after continuing what `source` has left."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = Checkpoint(f"{source}-32").restore(state_of(lite, OTHER_START))
        return distance(trained(lite, state, range(2, STEPS)), EXPECTED)

    return case


def outcome(devices, engine, case, precision="32"):
    strategy = ENGINES[engine]() if engine in ENGINES else "ddp" if engine in BY_HAND else engine
    lite = Runner("cpu", strategy, devices, precision=precision)
    lite.engine, lite.precision_name = engine, precision
    return lite.run(continuing(case.removeprefix("from_")) if case.startswith("from_") else globals()[case])


if __name__ == "__main__":
    main(outcome)
