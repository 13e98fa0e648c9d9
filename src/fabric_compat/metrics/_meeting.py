"""One exchange between peers. Whatever goes wrong on one of them is raised on all."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fabric_compat.engines._roll_call import roll_call
from fabric_compat.engines._waiting import name_ranks
from fabric_compat.metrics._peers import Peers
from fabric_compat.metrics._wire import packed, unpacked


@dataclass(frozen=True)
class Call:
    what: str
    # The ticket of the last meeting about the same metrics, and whether their values are still those of then.
    last_ticket: bytes | None = None
    is_cached: bool = False


class Meeting(NamedTuple):
    values: list[Any]
    ticket: bytes


class _Letter(NamedTuple):
    call: Call
    ticket: bytes
    value: Any
    failure: str | None = None


def exchange(peers: Peers, value: object, device: torch.device) -> list[Any]:
    return [unpacked(each, device) for each in peers.buffers(packed(value, peers.device))]


def meet(peers: Peers, call: Call, offer: Callable[[], object], device: torch.device) -> Meeting | None:
    """What each peer offers. `None` tells a rank with a cached value that the others are not repeating the call."""
    while _all_have_come(peers, call):
        letters = [unpacked(each, device) for each in peers.buffers(_sealed(call, offer, peers.device))]
        calls = [each.call for each in letters]
        is_same_call = len({replace(each, is_cached=False) for each in calls}) == 1
        if is_same_call or not any(each.is_cached for each in calls):
            _refuse_failures(letters)
            return Meeting([each.value for each in letters], letters[0].ticket)
        if call.is_cached:
            break
    return None


def _all_have_come(peers: Peers, call: Call) -> bool:
    if peers.is_whole_job and peers.size > 1:
        try:
            # One name for both, so that ranks in different calls meet and can say so.
            roll_call("A metric's `compute` or `gather_for_metrics`", because="each has its own samples", advice="")
        except RuntimeError:
            if not call.is_cached:
                raise
            return False
    return True


def _sealed(call: Call, offer: Callable[[], object], device: torch.device) -> torch.Tensor:
    ticket = os.urandom(8)
    try:
        return packed(_Letter(call, ticket, offer()), device)
    except Exception as error:  # Raised here, it would leave the others waiting.
        return packed(_Letter(call, ticket, None, str(error)), device)


def _refuse_failures(letters: list[_Letter]) -> None:
    what = letters[0].call.what
    for index, letter in enumerate(letters):
        if letter.call.what != what:
            raise RuntimeError(
                f"Rank 0 is in {what}, but rank {index} is in {letter.call.what}. "
                "Make the same calls on all ranks, in the same order."
            )
    if failed := [index for index, letter in enumerate(letters) if letter.failure is not None]:
        raise RuntimeError(f"{what} failed on {name_ranks(failed)}: {letters[failed[0]].failure}")
