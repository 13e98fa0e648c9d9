"""One exchange between peers, in two collectives. Whatever goes wrong on one rank is raised on all."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fabric_compat.comm.peers import Peers
from fabric_compat.comm.rank_monitor import require_all_ranks
from fabric_compat.comm.waiting import name_ranks
from fabric_compat.comm.wire import pack, unpack

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ExchangeRequest:
    what: str
    # The ticket of the last meeting about the same metrics, and whether their values are still those of then.
    last_ticket: int | None = None
    is_cached: bool = False


class ExchangeResult(NamedTuple):
    values: list[Any]
    ticket: int


class _Header(NamedTuple):
    """It goes to every rank of a mesh, so that all its data groups decide alike."""

    length: int
    what: int
    last_ticket: int
    is_cached: int
    has_failed: int
    ticket: int


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def exchange(peers: Peers, value: object) -> list[Any]:
    own = pack(value, peers.device)
    longest = max(length for (length,) in peers.numbers([len(own)]))
    return [unpack(each, _CPU) for each in peers.buffers(own, longest)]


def exchange_states(
    peers: Peers, call: ExchangeRequest, offer: Callable[[], object], device: torch.device
) -> ExchangeResult | None:
    """What each peer offers. `None` tells a rank with a cached value that the others are not repeating the call."""
    while _all_have_come(peers, call):
        own, failure = _sealed(offer, peers.device)
        ticket = int.from_bytes(os.urandom(7), "little")  # Not from a generator that the program has seeded.
        header = _Header(len(own), digest(call.what), call.last_ticket or 0, call.is_cached, bool(failure), ticket)
        headers = [_Header(*each) for each in peers.callers.numbers(header)]
        if len({(each.what, each.last_ticket) for each in headers}) > 1 and any(each.is_cached for each in headers):
            if call.is_cached:
                break
            continue
        if any(each.has_failed or each.what != header.what for each in headers):
            raise RuntimeError(_complaint(exchange(peers.callers, (call.what, failure))))
        buffers = peers.buffers(own, max(each.length for each in headers))
        return ExchangeResult([unpack(each, device) for each in buffers], headers[0].ticket)
    return None


def _all_have_come(peers: Peers, call: ExchangeRequest) -> bool:
    if peers.is_whole_job and peers.size > 1:
        try:
            # One name for both, so that ranks in different calls meet and can say so.
            what = "A metric's `compute` or `gather_for_metrics`"
            require_all_ranks(what, because="each has its own samples", advice="", yields_to_other_calls=call.is_cached)
        except RuntimeError:
            if not call.is_cached:
                raise
            return False
    return True


def _sealed(offer: Callable[[], object], device: torch.device) -> tuple[torch.Tensor, str | None]:
    try:
        return pack(offer(), device), None
    except Exception as error:  # Raised here, it would leave the others waiting.
        return torch.empty(0), str(error) or repr(error)


def _complaint(reports: list[tuple[str, str | None]]) -> str:
    what = reports[0][0]
    for rank, (other, _) in enumerate(reports):
        if other != what:
            return f"Rank 0 is in {what}, but rank {rank} is in {other}. Make the same calls on all, in one order."
    failed = [rank for rank, (_, failure) in enumerate(reports) if failure]
    return f"{what} failed on {name_ranks(failed)}: {reports[failed[0]][1]}"
