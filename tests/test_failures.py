"""When a rank or its parent fails, every process ends and the first cause is printed last."""

import itertools

import pytest

from faults import EVENTS, PEERS, STRATEGIES, strike

CAUSES = {
    "raise": "rank {} raised ValueError: the loss is not finite",
    "exit": "rank {} exited with code 7",
    "kill": "was killed",
    "kill-parent": "was killed",
    "term": "received SIGTERM",
    "ctrl-c": "was interrupted by SIGINT",
    "int": "was interrupted by SIGINT",
}
FURTHER_EVENTS = ("exit 0", "exit 1", "int", "kill-parent")


def matrix():
    """The quick run has every launch method with every event, and the peers in turn."""
    for (row, strategy), (column, event) in itertools.product(enumerate(STRATEGIES), enumerate(EVENTS + FURTHER_EVENTS)):
        for index, peer in enumerate(PEERS):
            is_quick = event in EVENTS and (row + column) % 2 == index
            yield pytest.param(strategy, event, peer, marks=pytest.mark.slow if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("strategy", "event", "peer"), list(matrix()))
def test_nothing_is_left_and_the_cause_comes_last(tmp_path, strategy, event, peer):
    action, _, victim = event.partition(" ")
    aftermath = strike(tmp_path, strategy, event, peer)

    assert aftermath.seconds is not None, f"a process was left behind:\n{aftermath.stderr}"
    assert aftermath.code not in (0, None)
    assert "fabric-compat: the job ended because" in aftermath.last_line, aftermath.stderr
    assert CAUSES[action].format(victim) in aftermath.last_line, aftermath.stderr
    assert f"rank {victim or 0} " in aftermath.last_line
    assert "gloo/transport" not in aftermath.stderr
    if action == "raise":
        assert aftermath.stderr.count('raise ValueError("the loss is not finite")') == 1
    if victim and peer == "busy":
        assert (tmp_path / f"rank{1 - int(victim)}.unwound").exists(), "the peer's `finally` block did not run"
