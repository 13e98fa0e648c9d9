"""What a save and a step may take of the card, in bytes and in host syncs. These are counted, never timed."""

import signal
import uuid
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution.dtensor.randomness import CHECK_EVERY, FIRST_CHECKS
from support.cards import count_host_syncs, measure_peak_bytes, two_cards
from support.errors import describe_error
from support.gpu_strategies import STRATEGIES, list_strategies, run_on_cards

pytestmark = pytest.mark.gpu

WIDTH, DEPTH = 128, 12
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


class Stack(nn.Module):
    def __init__(self, width=WIDTH, depth=DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, inputs):
        for layer in self.layers:
            inputs = layer(inputs).tanh()
        return inputs


def set_up(lite, width=WIDTH, depth=DEPTH):
    """Return the state, and a function that takes one step. `lite` may also be a `Fabric`."""
    torch.manual_seed(0)
    net, inputs = Stack(width, depth), torch.ones(2, width, device=lite.device)
    model, optimizer = lite.setup(net, torch.optim.Adam(net.parameters()))

    def step():
        optimizer.zero_grad()
        lite.backward(model(inputs).square().mean() / 100)
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, step


def measure_saves(lite, folder):
    state, step = set_up(lite)
    step()
    checkpoint = Checkpoint(folder)
    peaks = [measure_peak_bytes(lambda: checkpoint.save(state))]
    peaks.append(measure_peak_bytes(lambda: (checkpoint.save(state, blocking=False), checkpoint.wait())))
    return max(peaks)


@two_cards
@pytest.mark.parametrize("strategy", list_strategies())
def test_a_save_takes_at_most_one_shard_of_the_weights_and_the_largest_tensor(cards, strategy):
    peaks = cards.run(run_on_cards, strategy, "32-true", measure_saves, uuid.uuid4().hex)
    assert max(peaks) <= DEPTH * LAYER_BYTES / 2 + LAYER_BYTES


def measure_steps_around_restore(lite, folder):
    def measure_step():
        before = torch.cuda.memory_allocated()
        return before + measure_peak_bytes(step)

    state, step = set_up(lite)
    usual = [measure_step() for _ in range(3)]
    (checkpoint := Checkpoint(folder)).save(state)
    checkpoint.restore(state)
    return measure_step() / max(usual[1:])


@pytest.mark.parametrize("strategy", list_strategies())
@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("32-true", marks=pytest.mark.full)])
def test_the_step_after_a_restore_takes_no_more_than_another(cards, strategy, precision):
    assert max(cards.run(run_on_cards, strategy, precision, measure_steps_around_restore, uuid.uuid4().hex)) <= 1.001


def count_syncs_of_steps(step, count=3):
    for _ in range(FIRST_CHECKS):  # DDP and meshes compare the ranks in their first steps.
        step()
    with count_host_syncs() as found:
        for _ in range(count):
            step()
    return found[0]


def count_our_syncs(lite, count=3):
    # ZeRO stage 3 waits for an event only if the card is behind. It always is here, so that timing changes no count.
    always_behind = mock.patch.object(torch.cuda.Event, "query", return_value=False)
    with always_behind if getattr(lite.strategy, "zero_stage_3", False) else nullcontext():
        return count_syncs_of_steps(set_up(lite, 8, 2)[1], count)


def count_syncs_of_plain_torch(strategy, precision):
    """Count for the same step in plain torch. FSDP and DeepSpeed are set up by stock Fabric."""
    if strategy.startswith(("fsdp", "zero")):
        stock = STRATEGIES[strategy]()
        if strategy.startswith("zero"):
            stock.config |= {"gradient_clipping": 0.0, "zero_force_ds_cpu_optimizer": False}
        fabric = Fabric(accelerator="cuda", strategy=stock, devices=dist.get_world_size(), precision=precision)
        fabric.launch()
        return count_our_syncs(fabric)
    model, inputs = nn.parallel.DistributedDataParallel(Stack(8, 2).cuda()), torch.ones(2, 8, device="cuda")
    weights, scaler = model.parameters(), torch.amp.GradScaler(enabled=precision == "16-mixed")
    optimizer = (
        ZeroRedundancyOptimizer(weights, torch.optim.Adam) if strategy == "ddp_sharded" else torch.optim.Adam(weights)
    )

    def step():
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    return count_syncs_of_steps(step)


@pytest.mark.parametrize("strategy", list_strategies(leaving_out=["zero0", "zero2_offload", "zero3_offload"]))
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_step_has_no_host_sync_that_plain_torch_lacks(cards, strategy, precision):
    ours, plain = (
        cards.run(run_on_cards, strategy, precision, count_our_syncs),
        cards.run(count_syncs_of_plain_torch, strategy, precision),
    )
    assert max(ours) <= max(plain)


def test_the_later_checks_of_a_mesh_add_no_host_sync(cards):
    assert not any(cards.run(run_on_cards, "mesh_tensor_parallel", "32-true", count_our_syncs, CHECK_EVERY))


def gather_and_check_preemption(lite, folder):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    checkpoint, own = Checkpoint(folder, preemptible=True), torch.full((2,), lite.global_rank, device=lite.device)
    for number, handler in handlers.items():  # These ranks serve other tests too.
        signal.signal(number, handler)
    with count_host_syncs() as ours:
        gathered, is_preempted = lite.all_gather({"own": own}), checkpoint.save_if_preempted({})
    with count_host_syncs() as control:
        rows = gathered["own"].tolist()
    return ours[0], control[0], rows, is_preempted


@two_cards
def test_all_gather_and_save_if_preempted_add_no_host_sync(cards):
    found = cards.run(run_on_cards, "ddp", "32-true", gather_and_check_preemption, uuid.uuid4().hex)
    assert found == [(0, 1, [[0, 0], [1, 1]], False)] * 2


def gather_uneven_rows(lite):
    return describe_error(lambda: lite.all_gather(torch.ones(lite.global_rank + 1, device=lite.device)))


@two_cards
def test_all_gather_still_refuses_uneven_shapes_on_every_rank(cards):
    for message in cards.run(run_on_cards, "ddp", "32-true", gather_uneven_rows):
        assert "float32 of shape (1,) on rank 0 and float32 of shape (2,) on rank 1" in message


def save_in_background(folder):
    """Each size is just above a power of two, and the last tensor spans two slabs."""
    sizes = [2**20 + 1] * 7 + [2**21 + 1, 0]
    state = {
        f"t{index}": torch.arange(size, dtype=torch.float32, device="cuda") + index for index, size in enumerate(sizes)
    }
    state["transposed"] = torch.arange(6, device="cuda").view(2, 3).T
    checkpoint, before = Checkpoint(folder), torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    checkpoint.save(state, blocking=False)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"] - before
    torch.testing.assert_close(checkpoint.restore_dict(), state, rtol=0, atol=0, check_device=False)
    return pinned / sum(tensor.nbytes for tensor in state.values())


def test_a_background_save_pins_little_more_than_the_state(cards):
    assert cards.run(save_in_background, uuid.uuid4().hex)[0] <= 1.15
