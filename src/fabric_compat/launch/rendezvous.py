"""Wait for all ranks before `init_process_group` does, because torch waits for half an hour without a message."""

from __future__ import annotations

import itertools
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, cast

import torch
from lightning.fabric.strategies import Strategy
from torch.distributed import PrefixStore, Store, TCPStore

from fabric_compat.comm.abort import Cause, abort_job
from fabric_compat.comm.attempt import Attempt, is_store_kept_between_attempts
from fabric_compat.comm.store import mark_store_as_fresh, propose
from fabric_compat.comm.waiting import name_ranks, read_seconds, wait_until
from fabric_compat.config.settings import RENDEZVOUS_REPORT_VARIABLE
from fabric_compat.internals.fabric_strategies import get_collective_timeout
from fabric_compat.internals.torch_distributed import get_rendezvous_handlers
from fabric_compat.launch.supervisor.script import list_finished_children
from fabric_compat.utils import patches

if TYPE_CHECKING:
    from fabric_compat.launch.launchers import MultiProcessStrategy

_FIRST_REPORT_SECONDS = 15.0
# A rank whose machine has been heard from is only preparing, and is mentioned this many times later.
_PATIENCE_FACTOR = 20
_ADVICE = "Check MASTER_ADDR, MASTER_PORT and NODE_RANK, and that every machine has started the program."
_NO_ADVICE = "The program has started there, but has not reached `run` yet."
_rendezvous_numbers = itertools.count()


@dataclass(frozen=True)
class Place:
    """Where the ranks of a job meet, and which of them this process is."""

    host: str
    port: int
    rank: int
    world_size: int
    ranks_per_machine: int = 1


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
    place = Place(cluster.main_address, cluster.main_port, cluster.global_rank(), cluster.world_size(), processes)
    with rendezvous(place, get_collective_timeout(strategy)):
        yield


@contextmanager
def rendezvous(place: Place, timeout: timedelta) -> Iterator[Store]:
    """Yield a store once all ranks have connected to it, and report the missing ranks meanwhile.

    Create the process group inside the block. torch shares this store's server, which has to live until then.

    Raises:
        ValueError: If the ranks disagree about the world size, or two processes have the same rank.
        TimeoutError: If a rank does not arrive within `timeout`.
    """
    is_server = place.rank == 0 and not is_store_kept_between_attempts()
    if not is_server:
        is_beside_server = place.rank < place.ranks_per_machine and _is_this_machine(place.host)
        _wait(place, timeout, lambda: _is_listening(place.host, place.port), lambda: [0], is_reached=is_beside_server)
    store: Store = TCPStore(place.host, place.port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True)
    with patches.FRESH_STORE.temporarily():
        if is_store_kept_between_attempts():
            attempt = Attempt(store, place.rank, place.world_size)
            _wait(place, timeout, attempt.advance, lambda: attempt.missing, is_reached=True)
            store = PrefixStore(attempt.name, store)
            _prefix_next_store(attempt.name)
        else:
            store = PrefixStore(str(next(_rendezvous_numbers)), store)
        store = PrefixStore("fabric-compat/rendezvous", store)
        _count_ranks(place, timeout, store)
        yield store


def _prefix_next_store(prefix: str) -> None:
    """Hide earlier attempts' keys from `init_process_group`, which would connect to the addresses of dead ranks."""
    handlers = get_rendezvous_handlers()
    stock = handlers["env"]

    def create_store(*args: object, **kwargs: object) -> Iterator[tuple[Store, int, int]]:
        mark_store_as_fresh()
        return ((PrefixStore(prefix, store), rank, size) for store, rank, size in stock(*args, **kwargs))

    patches.FRESH_STORE.set_item(handlers, "env", create_store)


def _count_ranks(place: Place, timeout: timedelta, store: Store) -> None:
    address = f"{place.host}:{place.port}"
    if (agreed := int(propose(store, "world size", str(place.world_size)))) != place.world_size:
        raise ValueError(
            f"Rank {place.rank} expects {place.world_size} processes, but others at {address} expect {agreed}. Give "
            "every machine the same `devices` and `num_nodes`, and each job its own MASTER_PORT."
        )
    if store.add(f"rank {place.rank}", 1) > 1:
        raise ValueError(
            f"Two processes at {address} are both rank {place.rank}. Give each machine its own NODE_RANK, and each "
            "job its own MASTER_PORT."
        )
    store.add("present", 1)
    _wait(
        place,
        timeout,
        lambda: store.add("present", 0) >= place.world_size,
        lambda: [rank for rank in range(place.world_size) if not store.add(f"rank {rank}", 0)],
    )


def _is_this_machine(host: str) -> bool:
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


def _is_listening(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), timeout=2):
            return True
    except OSError:
        return False


def _wait(
    place: Place,
    timeout: timedelta,
    is_done: Callable[[], bool],
    find_missing: Callable[[], list[int]],
    *,
    is_reached: bool | None = None,
) -> None:
    """Wait until `is_done()`, and print what this rank waits for whenever the wait has doubled.

    `is_reached` says whether the missing ranks' machines are known to be reachable. By default, those are from which
    any rank has arrived.
    """
    next_report = first_report = read_seconds(RENDEZVOUS_REPORT_VARIABLE, _FIRST_REPORT_SECONDS)

    def describe() -> tuple[str, str]:
        missing = find_missing()
        machines = Counter(rank // place.ranks_per_machine for rank in missing)
        is_silent = place.ranks_per_machine in machines.values() if is_reached is None else not is_reached
        where = f"rank {place.rank} waits at {place.host}:{place.port} for {name_ranks(missing)}"
        return where, _ADVICE if is_silent else _NO_ADVICE

    def report_or_give_up(waited: float) -> str | None:
        nonlocal next_report
        if finished := list_finished_children():
            abort_job(Cause(finished[0], "exited without an error before it reached `run`. Every rank has to call it"))
        if waited > timeout.total_seconds():
            return "After {:.0f} s, {}. {}".format(waited, *describe())
        if waited > next_report:
            where, advice = describe()
            if advice is _ADVICE or waited > _PATIENCE_FACTOR * first_report:
                print(f"fabric-compat: after {waited:.0f} s, {where}. {advice}", file=sys.stderr, flush=True)
            next_report *= 2
        return None

    if (message := wait_until(is_done, report_or_give_up)) is not None:
        raise TimeoutError(message)
