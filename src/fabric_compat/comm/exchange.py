"""Exchange values between ranks in two collectives. An error on one rank is raised on all."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fabric_compat.comm.all_ranks import do_all_ranks_reach, require_all_ranks
from fabric_compat.comm.peers import Peers
from fabric_compat.comm.waiting import name_ranks
from fabric_compat.comm.wire import pack, unpack

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ExchangeRequest:
    what: str
    # The ticket of the last exchange of the same metrics, and whether the value computed then is still valid.
    last_ticket: int | None = None
    is_cached: bool = False


class ExchangeResult(NamedTuple):
    values: list[Any]
    ticket: int


class _Header(NamedTuple):
    """The first message of an exchange. It goes to every rank of a mesh, so that all data groups decide alike."""

    length: int
    what: int
    last_ticket: int
    is_cached: int
    has_failed: int
    ticket: int


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def exchange(peers: Peers, value: object) -> list[Any]:
    """Return the `value` of every peer, with its tensors on the CPU."""
    own = pack(value, peers.device)
    longest = max(length for (length,) in peers.gather_numbers([len(own)]))
    return [unpack(buffer, _CPU) for buffer in peers.gather_buffers(own, longest)]


def exchange_states(
    peers: Peers, call: ExchangeRequest, get_state: Callable[[], object], device: torch.device
) -> ExchangeResult | None:
    """Return the result of `get_state()` on every peer, with accelerator tensors on `device`.

    Return `None` if this rank has a cached value and the other ranks are not repeating the call.
    """
    while _wait_for_peers(peers, call):
        own, failure = _pack_or_describe_error(get_state, peers.device)
        ticket = int.from_bytes(os.urandom(7), "little")  # This must not draw from the program's generators.
        header = _Header(len(own), digest(call.what), call.last_ticket or 0, call.is_cached, bool(failure), ticket)
        headers = [_Header(*number) for number in peers.callers.gather_numbers(header)]
        if len({(header.what, header.last_ticket) for header in headers}) > 1 and any(
            header.is_cached for header in headers
        ):
            if call.is_cached:
                break
            continue
        if any(other.has_failed or other.what != header.what for other in headers):
            raise RuntimeError(_describe_failure(exchange(peers.callers, (call.what, failure))))
        buffers = peers.gather_buffers(own, max(header.length for header in headers))
        return ExchangeResult([unpack(buffer, device) for buffer in buffers], headers[0].ticket)
    return None


def _wait_for_peers(peers: Peers, call: ExchangeRequest) -> bool:
    if peers.is_whole_job and peers.size > 1:
        # Both calls share one name, so that ranks in different calls reach the exchange and can report the mismatch.
        what = "A metric's `compute` or `gather_for_metrics`"
        if call.is_cached:
            return do_all_ranks_reach(what)
        require_all_ranks(what, because="each has its own samples", advice="")
    return True


def _pack_or_describe_error(get_state: Callable[[], object], device: torch.device) -> tuple[torch.Tensor, str | None]:
    try:
        return pack(get_state(), device), None
    except Exception as error:  # Raising it here would leave the other ranks waiting.
        return torch.empty(0), str(error) or repr(error)


def _describe_failure(reports: list[tuple[str, str | None]]) -> str:
    what = reports[0][0]
    for rank, (other, _) in enumerate(reports):
        if other != what:
            return f"Rank 0 is in {what}, but rank {rank} is in {other}. Make the same calls on all, in one order."
    failed = [rank for rank, (_, failure) in enumerate(reports) if failure]
    return f"{what} failed on {name_ranks(failed)}: {reports[failed[0]][1]}"
