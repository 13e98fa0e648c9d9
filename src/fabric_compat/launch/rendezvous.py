"""Wait for all ranks before `init_process_group` does, because torch waits for half an hour without a message."""

from __future__ import annotations

import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, cast

import torch
from lightning.fabric.strategies import Strategy
from torch.distributed import PrefixStore, Store, TCPStore

from fabric_compat.comm.store import propose
from fabric_compat.comm.waiting import name_ranks, read_seconds, wait_until
from fabric_compat.config.settings import RENDEZVOUS_REPORT_VARIABLE
from fabric_compat.internals.fabric_strategies import get_collective_timeout

if TYPE_CHECKING:
    from fabric_compat.launch.launchers import MultiProcessStrategy

_FIRST_REPORT_SECONDS = 15.0
_ADVICE = "Check MASTER_ADDR, MASTER_PORT and NODE_RANK, and that every machine has started the program."
_rendezvous_numbers = itertools.count()


@contextmanager
def rendezvous_for(strategy: Strategy) -> Iterator[None]:
    """Enter the block, in which `strategy` sets up its process group, once every rank has arrived."""
    if not hasattr(strategy, "process_group_backend") or torch.distributed.is_initialized():
        yield
        return
    parallel = cast("MultiProcessStrategy", strategy)
    cluster, processes = parallel.cluster_environment, parallel.num_processes
    cluster.set_global_rank(cluster.node_rank() * processes + cluster.local_rank())
    cluster.set_world_size(parallel.num_nodes * processes)
    address = cluster.main_address, cluster.main_port
    # torch shares this store's server, so the store has to live until torch holds the server too.
    store = rendezvous(*address, cluster.global_rank(), cluster.world_size(), get_collective_timeout(strategy))
    yield
    del store


def rendezvous(host: str, port: int, rank: int, world_size: int, timeout: timedelta) -> Store:
    """Return a store at `host:port` once all ranks have connected to it, and report the missing ranks meanwhile.

    Raises:
        ValueError: If the ranks disagree about the world size, or two processes have the same rank.
        TimeoutError: If a rank does not arrive within `timeout`.
    """
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def wait(is_done: Callable[[], bool], find_missing: Callable[[], Iterable[int]]) -> None:
        _wait(is_done, lambda: f"rank {rank} waits at {host}:{port} for {name_ranks(find_missing())}", timeout)

    if not is_server:
        wait(lambda: _is_listening(host, port), lambda: [0])
    connection = TCPStore(host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = PrefixStore(f"fabric-compat/rendezvous/{attempt}/{next(_rendezvous_numbers)}", connection)
    if (agreed := int(propose(store, "world size", str(world_size)))) != world_size:
        raise ValueError(
            f"Rank {rank} expects {world_size} processes, but others at {host}:{port} expect {agreed}. Give every "
            "machine the same `devices` and `num_nodes`, and each job its own MASTER_PORT."
        )
    if store.add(f"rank {rank}", 1) > 1:
        raise ValueError(
            f"Two processes at {host}:{port} are both rank {rank}. Give each machine its own NODE_RANK, and each job "
            "its own MASTER_PORT."
        )
    store.add("present", 1)
    wait(
        lambda: store.add("present", 0) >= world_size,
        lambda: [other for other in range(world_size) if not store.add(f"rank {other}", 0)],
    )
    return store


def _is_listening(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=2):
            return True
    except OSError:
        return False


def _wait(is_done: Callable[[], bool], describe: Callable[[], str], timeout: timedelta) -> None:
    """Wait until `is_done()`, and print what this rank waits for whenever the wait has doubled."""
    next_report = read_seconds(RENDEZVOUS_REPORT_VARIABLE, _FIRST_REPORT_SECONDS)

    def report_or_give_up(waited: float) -> str | None:
        nonlocal next_report
        if waited > timeout.total_seconds():
            return f"After {waited:.0f} s, {describe()}. {_ADVICE}"
        if waited > next_report:
            print(f"fabric-compat: after {waited:.0f} s, {describe()}. {_ADVICE}", file=sys.stderr, flush=True)
            next_report *= 2
        return None

    if (message := wait_until(is_done, report_or_give_up)) is not None:
        raise TimeoutError(message)
