"""Meeting the other ranks before torch does, because torch waits half an hour without a word."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore, Store, TCPStore

from fabric_compat.comm.waiting import name_ranks, pauses, seconds_from
from fabric_compat.internals.fabric_strategies import collective_timeout

REPORT_VARIABLE = "FABRIC_COMPAT_RENDEZVOUS_REPORT"
_REPORT_SECONDS = 15.0
_meetings = itertools.count()


@contextmanager
def meeting(strategy: Any) -> Iterator[None]:
    """Around setting up the process group: enter the block once every rank is here."""
    if not hasattr(strategy, "process_group_backend") or torch.distributed.is_initialized():
        yield
        return
    cluster, processes = strategy.cluster_environment, strategy.num_processes
    cluster.set_global_rank(cluster.node_rank() * processes + cluster.local_rank())
    cluster.set_world_size(strategy.num_nodes * processes)
    # torch shares the store's server, which has to live until torch holds it too.
    address = cluster.main_address, cluster.main_port
    store = meet(*address, cluster.global_rank(), cluster.world_size(), collective_timeout(strategy))
    yield
    del store


def meet(host: str, port: int, rank: int, world_size: int, timeout: timedelta) -> Store:
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def wait(is_over: Callable[[], bool], absent: Callable[[], Iterable[int]]) -> None:
        _wait(is_over, lambda: f"rank {rank} waits at {host}:{port} for {name_ranks(absent())}", timeout)

    if not serves:
        wait(lambda: _is_listening(host, port), lambda: [0])
    server = TCPStore(host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = PrefixStore(f"fabric-compat/meeting/{attempt}/{next(_meetings)}", server)
    if (agreed := int(store.compare_set("world size", "", str(world_size)))) != world_size:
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
        lambda: [each for each in range(world_size) if not store.add(f"rank {each}", 0)],
    )
    return store


def _is_listening(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=2):
            return True
    except OSError:
        return False


def _wait(is_over: Callable[[], bool], describe: Callable[[], str], timeout: timedelta) -> None:
    start, next_report = time.monotonic(), seconds_from(REPORT_VARIABLE, _REPORT_SECONDS)
    advice = "Check MASTER_ADDR, MASTER_PORT and NODE_RANK, and that every machine has started the program."
    for pause in pauses():
        if is_over():
            return
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimeoutError(f"After {waited:.0f} s, {describe()}. {advice}")
        if waited > next_report:
            print(f"fabric-compat: after {waited:.0f} s, {describe()}. {advice}", file=sys.stderr, flush=True)
            next_report *= 2
        time.sleep(pause)
