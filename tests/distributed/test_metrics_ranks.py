"""Metrics and gathers on real ranks. The cases are in `programs/metric_cases.py`, and each set of ranks starts once."""

import pytest

from programs.metric_zoo import COMPOUND, CORE, RARE, STOCK
from support import PROGRAMS, run

pytestmark = pytest.mark.slow

EVERYWHERE = ("2", "3", "2x2")
LOADERS = (
    *("plain", "shuffled", "one by one", "unbatched", "workers", "own sampler", "own DistributedSampler"),
    *("wrapper of the other copy", "several padded batches", "plain batch sampler", "own batch sampler"),
    *("own batch sampler and workers", "dataset that batches", "distributed loader", "DatasetPart"),
    *("shuffled DatasetPart", "StreamPart"),
)
GUESSES = (
    *("flattened", "mean", "number", "two loaders", "after the loop", "kept batches", "opaque sampler"),
    *("copied sampler", "part of a part", "stream in workers"),
)


def cases(*names, ranks=EVERYWHERE, in_full=()):
    marked = [(each, ()) for each in ranks] + [(each, pytest.mark.full) for each in in_full]
    found = [pytest.param(each, name, marks=marks, id=f"{each}-{name}") for each, marks in marked for name in names]
    return pytest.mark.parametrize(("ranks", "case"), found)


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    """The outcomes on each rank, of all selected cases."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    finished = {}

    def outcomes(ranks):
        if ranks not in finished:
            finished[ranks] = None
            names = [each["case"] for each in selected if each["ranks"] == ranks]
            folder, env = tmp_path_factory.mktemp("metrics"), {"FABRIC_COMPAT_COLLECTIVE_TIMEOUT": "60"}
            finished[ranks] = run(PROGRAMS / "metric_cases.py", ranks, *names, cwd=folder, env=env, timeout=590)
        assert finished[ranks] is not None, "the launch did not end"
        return finished[ranks].result

    return outcomes


@pytest.fixture
def failures(launches, ranks, case):
    return "\n".join(dict.fromkeys(each for each in launches(ranks)[case] if each != "passed"))


@cases(*(f"over_a_loader:{name}:{count}" for name in CORE for count in (1, 7, 101)), "random_splits")
def test_the_value_is_that_of_one_process(failures):
    assert not failures, failures


@cases(
    *(f"over_a_loader:{name}:37" for name in STOCK | COMPOUND),
    *(f"with_an_empty_rank:{name}" for name in STOCK | COMPOUND),
    ranks=["3"],
    in_full=["2", "2x2"],
)
def test_stock_metrics_collections_and_wrappers(failures):
    assert not failures, failures


@cases(
    *(f"over_a_loader:{name}:37" for name in RARE),
    *(f"with_an_empty_rank:{name}" for name in RARE),
    ranks=[],
    in_full=["3"],
)
def test_rarer_stock_metrics(failures):
    assert not failures, failures


@cases("wrong_in_torchmetrics", ranks=["2", "3"])
def test_a_metric_that_torchmetrics_combines_wrongly_is_refused(failures):
    assert not failures, failures


@cases(
    # torchmetrics' `MinMaxMetric.forward` forgets the earlier batches, in one process too.
    *(f"over_a_loader:{name}:13:forward" for name in CORE | COMPOUND if name != "MinMaxMetric"),
    *("tracked_over_epochs", "copies_stay_set_up", "synced_on_each_step", "gradient_of_a_synced_step"),
    ranks=["2", "2x2"],
    in_full=["3"],
)
def test_other_ways_to_use_a_metric(failures):
    assert not failures, failures


@cases(
    *("reductions_without_add_state", "every_reduction", "lists_go_element_first", "non_contiguous_state"),
    *("every_dtype", "uneven_tensors", "forward_is_the_batch_value", "own_process_group", "own_sync_function"),
    "own_sync_method_in_place",
)
def test_the_old_contract(failures):
    assert not failures, failures


@cases(
    *("cached_on_some_ranks", "repeated_on_one_rank:compute", "mismatched_shapes", "mismatched_states"),
    *("mismatched_calls", "broken_on_one_rank"),
)
def test_ranks_that_disagree(failures):
    assert not failures, failures


@cases(
    "repeated_on_one_rank:barrier", "repeated_on_one_rank:save", "computed_on_one_rank", ranks=["2"], in_full=["2x2"]
)
def test_a_call_on_one_rank_does_not_hang(failures):
    assert not failures, failures


@cases("two_collectives", ranks=["2", "3"])
def test_the_number_of_collectives_is_fixed(failures):
    assert not failures, failures


@cases(*(f"each_sample_once:{kind}" for kind in LOADERS), "dropped_last_batch", ranks=["3"], in_full=["2", "2x2"])
def test_padding_is_left_out_with_every_loader(failures):
    assert not failures, failures


@cases(
    *("validation_inside_training", "many_metrics_after_validation"),
    *("the_model_still_sees_the_padding", "anything_goes_without_padding"),
)
def test_padding_in_usual_loops(failures):
    assert not failures, failures


@cases("old_releases", ranks=["2"])
def test_padding_under_the_old_releases(failures):
    assert not failures, failures


@cases(*(f"never_guessed:{kind}" for kind in GUESSES), ranks=["2"], in_full=["3", "2x2"])
def test_padding_that_cannot_be_found_is_refused_on_every_rank(failures):
    assert not failures, failures


@cases(
    *(
        "gathered_structures",
        "gathered_objects",
        "gathered_strings",
        "kept_outputs",
        "gathered_uneven",
        "gathered_mismatches",
    ),
    *("all_gather_as_before", "all_gather_of_unequal_shapes"),
)
def test_gathering(failures):
    assert not failures, failures


@cases(
    *(f"resumed:{kind}" for kind in ("shuffled", "own batch sampler", "shuffled DatasetPart", "StreamPart")),
    "rewound_in_the_loop",
    ranks=["2"],
    in_full=["3", "2x2"],
)
def test_resuming_in_the_middle_of_a_pass(failures):
    assert not failures, failures
