"""The two functions that touch the machine. They are apart so that a test can replace them."""

from __future__ import annotations

import ipaddress
import json
import os
import socket
from datetime import timedelta

from fabric_compat.utils import patches

_TIMEOUT = timedelta(minutes=30)


def list_devices(kind: str | None) -> list[str]:
    import torch

    from fabric_compat.accelerators.cuda import count_gpus

    gpus = count_gpus()
    kind = kind or ("gpu" if gpus else "cpu")
    count = gpus if kind == "gpu" else 1
    if count and torch.distributed.is_initialized():
        count = torch.distributed.get_world_size()
    return [f"{kind}:{rank}" for rank in range(count)]


def initialize(job_addresses: str | None, num_processes: int | None, process_id: int | None) -> None:
    import torch

    if torch.distributed.is_initialized():
        place = torch.distributed.get_world_size(), torch.distributed.get_rank()
        if num_processes not in (None, place[0]) or process_id not in (None, place[1]):
            raise RuntimeError(f"This process has already joined a job, as rank {place[1]} of {place[0]}.")
    elif (job_addresses, num_processes, process_id) == (None, None, None):
        _join_launcher()
    else:
        _join(*_parse_job(job_addresses, num_processes, process_id))


def _parse_job(addresses: str | None, size: int | None, rank: int | None) -> tuple[str, int, int, int]:
    given = f"Got job_addresses={addresses!r}, num_processes={size!r} and process_id={rank!r}."
    listed = [address.strip() for address in (addresses or "").split(",") if address.strip()]
    size = len(listed) if size is None and len(listed) > 1 else size
    if not listed or size is None or rank is None:
        raise ValueError(f"`initialize` needs all three values, as arguments or KERAS_DISTRIBUTION_ variables. {given}")
    if len(listed) not in (1, size):
        raise ValueError(f"Give one address, or one for each process. {given}")
    if not 0 <= rank < size:
        raise ValueError(f"process_id counts from 0 to num_processes - 1. {given}")
    host, _, port = listed[0].rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The first address has to be `host:port`. {given}")
    return host.strip("[]"), int(port), rank, size


def _join_launcher() -> None:
    from fabric_compat.config.releases import release_named
    from fabric_compat.launch.clusters import detect_cluster

    if (kind := detect_cluster(release_named("2"), 0)) is not None:
        cluster = kind()
        _join(cluster.main_address, cluster.main_port, cluster.global_rank(), cluster.world_size())


def _join(host: str, port: int, rank: int, size: int) -> None:
    import torch

    from fabric_compat.accelerators.cuda import choose_backend
    from fabric_compat.comm.rank_monitor import start_heartbeat
    from fabric_compat.launch.rendezvous import Place, rendezvous
    from fabric_compat.utils.exiting import pause_at_exit

    with rendezvous(Place(host, port, rank, size), _TIMEOUT) as store:
        store.set(f"machine {rank}", json.dumps([socket.gethostname(), _does_gloo_use_loopback()]))
        reports = [json.loads(text) for text in store.multi_get([f"machine {index}" for index in range(size)])]
        machines = [name for name, _ in reports]
        if machines != sorted(machines, key=machines.index):
            raise ValueError("The processes of one machine need consecutive values of process_id.")
        # Fabric reads these variables to learn that the processes are already running.
        local_rank, node_rank = rank - machines.index(machines[rank]), len(set(machines[: rank + 1])) - 1
        job = {"MASTER_ADDR": host, "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": size}
        for name, value in {**job, "LOCAL_RANK": local_rank, "NODE_RANK": node_rank}.items():
            patches.JOB_VARIABLES.set_item(os.environ, name, str(value))
        can_gloo_connect = len(set(machines)) == 1 or not any(uses_loopback for _, uses_loopback in reports)
        backend = choose_backend(with_gloo=can_gloo_connect)
        torch.distributed.init_process_group(backend, rank=rank, world_size=size, timeout=_TIMEOUT)
    pause_at_exit()
    start_heartbeat()


def _does_gloo_use_loopback() -> bool:
    """Return whether gloo would listen where no other machine can reach it. It looks up this machine's name."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return False
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True
