"""The proof of a deadlock, on jobs that exist only as lists of collectives."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.comm.abort import Cause
from fabric_compat.comm.deadlock import Call, Collective, RankState, Transfer, find_deadlock

RANKS = (0, 1, 2)
GROUPS = {"world": RANKS, "low": (0, 1), "high": (1, 2)}
jobs = st.lists(st.tuples(st.sampled_from(sorted(GROUPS)), st.sampled_from(["barrier", "all_reduce"])), max_size=8)


def list_programs(job):
    numbers, programs = Counter(), [[] for _ in RANKS]
    for group, name in job:
        numbers[group] += 1
        for rank in GROUPS[group]:
            programs[rank].append(Collective(group, GROUPS[group], numbers[group], name))
    return programs


def play(programs, turns):
    """Let the ranks take their turns, in which each passes a collective if all members have begun it."""
    places = [0 for _ in RANKS]
    for rank in turns:
        for wait in programs[rank][places[rank] : places[rank] + 1]:
            places[rank] += all(wait in programs[member][: places[member] + 1] for member in wait.ranks)
    return [
        RankState(tuple(program[place : place + 1]), {wait.group: wait.number for wait in program[: place + 1]})
        for program, place in zip(programs, places, strict=True)
    ]


@settings(derandomize=True, database=None, deadline=None)
@given(jobs, st.lists(st.sampled_from(RANKS), max_size=30))
def test_no_moment_of_a_healthy_job_is_a_deadlock(job, turns):
    assert find_deadlock(play(list_programs(job), turns)) is None


@settings(derandomize=True, database=None, deadline=None)
@given(jobs, st.sampled_from(RANKS), st.integers(1, 3))
def test_a_rank_that_ends_early_is_always_named(job, rank, left_out):
    programs = list_programs([*job, ("world", "barrier")])
    del programs[rank][-left_out:]
    cause = find_deadlock(play(programs, RANKS * 30))
    assert (cause.rank, cause.what.split()[0]) == (rank, "finished")


def wait_in(name, size=None, **fields):
    return RankState((Collective("world", RANKS, 1, name, size),), {"world": 1}, **fields)


@pytest.mark.parametrize(
    ("states", "rank", "words"),
    [
        ([wait_in("barrier"), wait_in("all_reduce", 4), wait_in("barrier")], 1, "waits in `all_reduce` of 4 value(s)"),
        ([wait_in("all_reduce", 4), wait_in("all_reduce", 4), wait_in("all_reduce", 5)], 2, "is out of step"),
        ([wait_in("barrier"), wait_in("all_reduce"), wait_in("broadcast")], 2, "evaluate it on all ranks"),
        ([wait_in("all_gather", forwards=3), *[wait_in("barrier", forwards=2)] * 2], 0, "that ranks 1, 2 went past"),
        ([wait_in("barrier"), wait_in("barrier"), RankState((Call("`save`", RANKS, "save/0"),))], 2, "in `save`"),
        ([wait_in("barrier"), *[wait_in("all_reduce", errors=(Cause(0, "raised E"),))] * 2], 0, "That was caught"),
        ([RankState(()), RankState((Transfer("recv", (0,)),)), RankState(())], 0, "needed it in `recv`"),
    ],
)
def test_the_cause_is_named(states, rank, words):
    cause = find_deadlock(states)
    assert cause.rank == rank
    assert words in cause.what


def test_a_transfer_with_a_living_peer_proves_nothing():
    sender, receiver = RankState((Transfer("send", (1,)),)), RankState((Transfer("recv", (0,)),))
    assert find_deadlock([sender, receiver, wait_in("barrier")]) is None


def test_without_torchs_record_nothing_is_proven():
    assert find_deadlock([wait_in("barrier"), wait_in("barrier"), RankState((), begun=None)]) is None


def test_a_rank_that_needs_an_ended_one_is_lost_whatever_the_others_wait_for():
    def find(begun_by_ended):
        stranded = RankState((Collective("pair", (0, 2), 1, "all_reduce"),), {"pair": 1})
        return find_deadlock([stranded, RankState((Transfer("recv", (0,)),)), RankState((), {"pair": begun_by_ended})])

    assert (find(0).rank, find(1)) == (2, None)
