"""What the other GPU tests assume of NCCL. These tests hold both the simulator and real cards to it."""

import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from fabric_compat.comm.observing import is_gpu_waiting_for_ranks, read_collectives
from fabric_compat.comm.store import open_store
from fabric_compat.comm.waiting import wait_until
from support import Job, free_port, write
from support.cards import ALL_CARDS, count_host_syncs, two_cards
from support.errors import describe_error

pytestmark = pytest.mark.gpu


def make_rows(*values):
    return [torch.tensor([float(value)], device="cuda") for value in values]


def call_each_collective():
    rank, results = dist.get_rank(), {}
    own = 10 * (rank + 1)
    for name, call in {
        "all_reduce": lambda out: dist.all_reduce(out[0].fill_(own), dist.ReduceOp.AVG),
        "reduce": lambda out: dist.reduce(out[0].fill_(own), 0),
        "broadcast": lambda out: dist.broadcast(out[0].fill_(own), 1),
        "all_gather": lambda out: dist.all_gather(out, *make_rows(own)),
        "gather": lambda out: dist.gather(*make_rows(own), None if rank else out, 0),
        "scatter": lambda out: dist.scatter(out[0], None if rank else make_rows(1, 2), 0),
        "reduce_scatter": lambda out: dist.reduce_scatter(out[0], make_rows(own, own + 1)),
        "all_to_all": lambda out: dist.all_to_all(out, make_rows(own, own + 1)),
        "send": lambda out: dist.recv(out[0], 0) if rank else dist.send(*make_rows(7), 1),
    }.items():
        call(out := make_rows(0, 0))
        results[name] = torch.cat(out).tolist()
    dist.all_to_all_single(out := torch.zeros(2, device="cuda"), torch.cat(make_rows(own, own + 1)))
    swap = [dist.P2POp(dist.isend, *make_rows(own), 1 - rank), dist.P2POp(dist.irecv, got := make_rows(0)[0], 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    return {**results, "all_to_all_single": out.tolist(), "batch_isend_irecv": got.tolist()}


@two_cards
def test_each_collective_gives_its_result(cards):
    first, second = cards.run(call_each_collective)
    assert {name: (first[name], second[name]) for name in first} == {
        "all_reduce": ([15, 0], [15, 0]),
        "reduce": ([30, 0], [20, 0]),
        "broadcast": ([20, 0], [20, 0]),
        "all_gather": ([10, 20], [10, 20]),
        "gather": ([10, 20], [0, 0]),
        "scatter": ([1, 0], [2, 0]),
        "reduce_scatter": ([30, 0], [32, 0]),
        "all_to_all": ([10, 20], [11, 21]),
        "send": ([0, 0], [7, 0]),
        "all_to_all_single": ([10, 20], [11, 21]),
        "batch_isend_irecv": ([20], [10]),
    }


def make_mistake(name):
    card = torch.ones(2, device="cuda")
    mistakes = {
        "mixed devices": lambda: card + torch.ones(2),
        "a CPU tensor": lambda: dist.all_reduce(torch.ones(2)),
        "int16": lambda: dist.all_reduce(card.short()),
        "a bitwise reduction": lambda: dist.all_reduce(card.int(), dist.ReduceOp.BOR),
    }
    return describe_error(mistakes[name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mixed devices", "Expected all tensors to be on the same device"),
        ("a CPU tensor", "No backend type associated with device type cpu"),
        pytest.param("int16", "not supported for NCCL", marks=two_cards),
        pytest.param("a bitwise reduction", "with NCCL", marks=two_cards),
    ],
)
def test_what_a_card_refuses(cards, name, message):
    assert message in cards.run(make_mistake, name)[0]


def run_ahead_of_other_rank():
    """Rank 1 joins the collective only after rank 0 has got past it, and past some work that needs its result."""
    store, value = open_store("run ahead"), torch.ones(3, device="cuda")
    (value * 2).add_(1).sum().item()  # A real card may wait for all its work when it first loads a kernel.
    dist.all_reduce(value.clone())
    if dist.get_rank() == 1:
        wait_until(lambda: store.check(["passed"]), lambda waited: "timeout" if waited > 60 else None)
    with count_host_syncs() as syncs:
        dist.all_reduce(value)
        total = (value * 2).add_(1).sum()
    seen = (is_gpu_waiting_for_ranks(), [str(collective) for collective in read_collectives()[0]][-1:])
    store.set("passed", "1")
    return syncs[0], total.item(), seen


@two_cards
def test_a_collective_returns_at_once_and_shows_as_unfinished(cards):
    first, second = cards.run(run_ahead_of_other_rank)
    assert first == (0, 15, (True, ["`all_reduce` of 3 value(s)"]))
    assert second[:2] == (0, 15)


def count_recorded_collectives():
    dist.all_reduce(value := torch.ones(1, device="cuda"))
    before = read_collectives()[1]["nccl/0"]
    dist.all_reduce(value)
    dist.broadcast(value, 0)
    return read_collectives()[1]["nccl/0"] - before


def test_the_flight_recorder_numbers_the_collectives(cards):
    assert set(cards.run(count_recorded_collectives)) == {2}


@two_cards
@pytest.mark.parametrize(
    ("machines", "address", "backend"),
    [
        ("ab", "127.0.1.1", "nccl"),
        pytest.param("ab", "192.0.2.1", "cpu:gloo,cuda:nccl", marks=pytest.mark.full),
        pytest.param("aa", "127.0.1.1", "cpu:gloo,cuda:nccl", marks=pytest.mark.full),
    ],
)
def test_initialize_adds_gloo_only_if_it_could_connect(tmp_path, machines, address, backend):
    """The names and their addresses are made up. All traffic stays on loopback."""
    source = f"""
        import os, socket, sys
        from unittest.mock import patch
        import torch.distributed as dist
        from fabric_compat.distribution import initialize

        def init_process_group(*args, stock=dist.init_process_group, **kwargs):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            stock(*args, **kwargs)

        def look_up(name, *args, stock=socket.getaddrinfo):
            return stock("{address}" if name in ("a", "b") else name, *args)

        rank = int(sys.argv[1])
        del os.environ["GLOO_SOCKET_IFNAME"]
        dist.init_process_group, socket.getaddrinfo = init_process_group, look_up
        with patch("socket.gethostname", return_value="{machines}"[rank]):
            initialize("127.0.0.1:{free_port()}", 2, rank)
        print("RESULT", f'"{{dist.get_backend()}}"')
    """
    script = write(tmp_path / "join.py", source)
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job([sys.executable, script, rank], tmp_path, ALL_CARDS)) for rank in (0, 1)]
        assert [job.finish(120).result for job in jobs] == [backend] * 2
