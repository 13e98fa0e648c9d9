"""Prove, from what each rank waits for, that none can ever go on, and name the rank that is the cause.

Being slow proves nothing. A job is deadlocked only if every rank is blocked or has ended, and each wait needs something
that another of these ranks has not done.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fabric_compat.comm.abort import Cause
from fabric_compat.comm.waiting import name_ranks

_SAME_CALLS = "Every rank has to make the same collective calls, in the same order"
_LONE_EVALUATION = (
    "A DDP model with buffers broadcasts them in its forward pass, so evaluate it on all ranks, or evaluate the model "
    "that you passed to `setup`"
)


@dataclass(frozen=True)
class Collective:
    """An unfinished collective. The members of a group number their collectives alike."""

    # The backend and the name of the process group.
    group: str
    ranks: Sequence[int]
    number: int
    name: str
    # The number of values, for the kinds of collective in which it is the same on every rank.
    size: int | None = None

    def __str__(self) -> str:
        return f"`{self.name}`" if self.size is None else f"`{self.name}` of {self.size} value(s)"


@dataclass(frozen=True)
class Call:
    """A call of this package that waits in the store until all of `ranks` have reached it."""

    name: str
    ranks: Sequence[int]
    # Ranks that are in the same call have the same key.
    key: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Transfer:
    """A wait for a message to or from any one of `ranks`."""

    name: str
    ranks: Sequence[int]

    def __str__(self) -> str:
        return f"`{self.name}`"


Wait = Collective | Call | Transfer


@dataclass(frozen=True)
class RankState:
    """What a blocked rank waits for. A rank that waits for nothing has ended."""

    # The rank may be able to go on when any of them finishes.
    waits: tuple[Wait, ...]
    # The number of the last collective that the rank has begun in each group. It is `None` if torch keeps no record,
    # or if another thread of the rank may begin one.
    begun: Mapping[str, int] | None = field(default_factory=dict)
    # Whether the rank can do without its call, and so resolves a deadlock by giving up.
    can_give_up: bool = False
    # The next two only help to name the cause: the passes through sharded weights, and the errors that have left `run`
    # since it last returned.
    forwards: int = 0
    errors: tuple[Cause, ...] = ()


def find_deadlock(states: Sequence[RankState]) -> Cause | None:
    """Return the cause if the job can never go on, and otherwise `None`. `states` has one entry for each rank."""
    waits = [(rank, wait) for rank, state in enumerate(states) for wait in state.waits]
    blockers = {wait: _find_blockers(wait, states) for wait in {wait for _, wait in waits}}
    if not all(blockers.values()):
        # A rank that needs one that has ended is lost, whatever the others wait for.
        blockers = _keep_waits_of_stranded_ranks(blockers, states)
    if not blockers:
        return None
    return (
        _blame_caught_error(states)
        or _blame_early_end(blockers, states)
        or _blame_lone_forward(states)
        or _blame_odd_rank(waits, blockers, states)
    )


def find_stranding(own: RankState, rank: int, ended: Mapping[int, RankState], world_size: int) -> Cause | None:
    """Return the cause if this rank waits for one of those that have ended. The other ranks may still be running."""

    def assume_running(other: int) -> RankState:
        return replace(own, waits=(Transfer("work", (other,)),), begun=None)  # A wait for itself proves nothing.

    return find_deadlock([own if at == rank else ended.get(at) or assume_running(at) for at in range(world_size)])


def _keep_waits_of_stranded_ranks(
    blockers: Mapping[Wait, list[int]], states: Sequence[RankState]
) -> dict[Wait, list[int]]:
    def needs_ended_rank(wait: Wait) -> bool:
        return isinstance(wait, Collective) and any(not states[rank].waits for rank in blockers[wait])

    return {wait: blockers[wait] for state in states if all(map(needs_ended_rank, state.waits)) for wait in state.waits}


def _find_blockers(wait: Wait, states: Sequence[RankState]) -> list[int]:
    """Return the ranks because of which `wait` cannot finish."""
    if isinstance(wait, Call):
        return [rank for rank in wait.ranks if wait not in states[rank].waits]
    if isinstance(wait, Transfer):  # torch keeps no record of transfers, so a living peer may have begun its half.
        return [] if any(states[rank].waits for rank in wait.ranks) else list(wait.ranks)
    return [rank for rank in wait.ranks if _has_not_begun(states[rank], wait) or _find_clash(states[rank], wait)]


def _has_not_begun(state: RankState, wait: Collective) -> bool:
    return state.begun is not None and state.begun.get(wait.group, 0) < wait.number


def _find_clash(state: RankState, wait: Collective) -> Collective | None:
    """Return the different collective that the rank has begun in the place of `wait`."""
    place = (wait.group, wait.number)
    same_place = (own for own in state.waits if isinstance(own, Collective) and (own.group, own.number) == place)
    return next((own for own in same_place if own != wait), None)


def _blame_caught_error(states: Sequence[RankState]) -> Cause | None:
    fewest = min(len(state.errors) for state in states)
    error = next((state.errors[fewest] for state in states if len(state.errors) > fewest), None)
    if error is None:
        return None
    return Cause(error.rank, f"{error.what}. That was caught, and left the other ranks waiting", error.traceback)


def _blame_early_end(blockers: Mapping[Wait, list[int]], states: Sequence[RankState]) -> Cause | None:
    ended = ((rank, wait) for wait, ranks in blockers.items() for rank in ranks if not states[rank].waits)
    first = min(ended, key=lambda pair: (pair[0], str(pair[1])), default=None)
    return None if first is None else Cause(first[0], describe_early_end(str(first[1])))


def describe_early_end(wait: str) -> str:
    return f"finished while another rank still needed it in {wait}. {_SAME_CALLS}"


def _blame_lone_forward(states: Sequence[RankState]) -> Cause | None:
    counts = [state.forwards for state in states]
    if (most := max(counts)) == min(counts):
        return None
    others = name_ranks(rank for rank, count in enumerate(counts) if count < most)
    return Cause(
        counts.index(most),
        f"began a forward pass that {others} went past. A forward pass needs every rank because the weights are "
        "sharded. Evaluate on all ranks, each with the same number of batches",
    )


def _blame_odd_rank(
    waits: Sequence[tuple[int, Wait]], blockers: Mapping[Wait, list[int]], states: Sequence[RankState]
) -> Cause:
    """Blame the rank whose wait the fewest others share. In a tie, a broadcast hints at a lone forward pass of DDP."""
    sharers = Counter(wait for _, wait in waits)
    rank, wait = min(waits, key=lambda pair: (sharers[pair[1]], pair[1].name != "broadcast"))
    other = blockers[wait][0]
    theirs = (isinstance(wait, Collective) and _find_clash(states[other], wait)) or states[other].waits[0]
    advice = _LONE_EVALUATION if wait.name == "broadcast" else _SAME_CALLS
    return Cause(rank, f"is out of step. It waits in {wait}, but rank {other} waits in {theirs}. {advice}")
