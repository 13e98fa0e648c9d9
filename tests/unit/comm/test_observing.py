"""Reading NCCL's record of collectives, in the cases that the simulated GPU does not produce."""

import pytest

from fabric_compat.comm import observing


def entry(number, retired, is_p2p=False, **fields):
    sizes = {"input_sizes": [[1]], "output_sizes": [[1]]}
    names = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce"}
    return {**names, **sizes, "collective_seq_id": number, "retired": retired, "is_p2p": is_p2p, **fields}


@pytest.mark.parametrize(
    ("entries", "unfinished", "begun"),
    [
        pytest.param([entry(1, True), entry(2, False), entry(3, False)], [2], 3, id="two under way"),
        pytest.param([entry(1, True), entry(1, False, True)], None, 1, id="a transfer under way"),
        pytest.param([entry(1, False, True), entry(1, True, True), entry(2, False)], [2], 2, id="a finished batch"),
        pytest.param([entry(1, False, state="completed"), entry(2, False)], [2], 2, id="no watchdog retires"),
        pytest.param([entry(500, False), entry(1, False)], [1], 1, id="a new group of the same name"),
    ],
)
def test_only_what_is_really_under_way_counts(monkeypatch, entries, unfinished, begun):
    monkeypatch.setattr(observing, "_list_backends", lambda: ["nccl"])
    monkeypatch.setattr(observing, "list_group_ranks", lambda: {"0": (0, 1)})
    monkeypatch.setattr(observing, "dump_flight_recorder", lambda *_, **__: {"entries": entries})
    monkeypatch.setattr(observing.dist, "get_world_size", lambda: 2)
    collectives, numbers = observing.read_collectives()
    assert (collectives and [collective.number for collective in collectives], numbers) == (
        unfinished,
        {"nccl/0": begun},
    )
