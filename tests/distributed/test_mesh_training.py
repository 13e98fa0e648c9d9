"""Meshes of four CPU processes, against plain torch in one. The cases are in `programs/mesh_cases.py`."""

import pytest

from support import PROGRAMS, run

slow, full = pytest.mark.slow, pytest.mark.full
MESHES = ("4x1", "1x4", "2x2")
TERMS = ("sum", "square", "largest", "rows", "spread", "distance")


def cases(*names, marks=slow):
    """The slow ones do not run again on the oldest torch, where transformers is not installed."""
    return [pytest.param(name, marks=marks) for name in names]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    specs = [item.callspec for item in request.session.items if item.module is request.module]
    selected = dict.fromkeys(spec.params["case"] for spec in specs)
    return run(PROGRAMS / "mesh_cases.py", 4, *selected, cwd=tmp_path_factory.mktemp("mesh"), timeout=590).result


@pytest.fixture
def on_ranks(outcomes, case):
    for found in outcomes[case]:
        if str(found).startswith("Traceback"):
            pytest.fail(found, pytrace=False)
    return outcomes[case]


@pytest.mark.parametrize(
    "case",
    [
        *(f"{mesh}:trains:mlp:{loss}" for mesh in MESHES for loss in ("mse", "ce")),
        *cases(*(f"{m}:trains:{kind}:{loss}" for m in MESHES for kind in ("gpt2", "llama") for loss in ("mse", "ce"))),
        *cases("2x2:trains:encoder:ce", "2x2:trains:qwen3:ce", "2x2:trains:llama:mse:data"),
        *(f"2x2:with_rules:{name}" for name in ("none", "split_output", "fsdp", "whole_bias")),
        *(
            "2x2t:with_rules:fsdp",
            "4x1:with_rules:fsdp",
            "4x1:idiom:penalty",
            "4x1:with_optimizer:foreach",
            "1x2x2:with_rules:two_model_axes",
            "4:with_rules:data_axis_only",
        ),
        *(f"2x2:with_optimizer:{name}" for name in ("foreach", "fused", "momentum", "adagrad", "adafactor")),
        *("2x2:idiom:penalty", "1x4:idiom:penalty", "2x2:idiom:own_clipping", "2x2:statistics", "1x4:statistics"),
        *(f"{mesh}:penalised:{term}" for mesh in ("2x2", "1x4") for term in TERMS),
        *("2x2:resumes_factors:file", "2x2:resumes_factors:checkpoint"),
        *("2x2:unclipped", "2x2:old_release:1.6", "2x2:old_release:default", "2x2:in_plain_fabric", "2x2:own_layout"),
        *("4:data_parallel:mesh", "2x2:data_parallel:mesh", "4:data_parallel:any"),
        *(f"2x2:idiom:{name}" for name in ("accumulation", "no_sync", "thawing", "weight_in_loss", "plain_backward")),
        *(f"2x2:idiom:{name}" for name in ("clip_by_value", "norm1", "norminf", "forward_without_backward")),
        *("2x2:idiom:evaluation", "2x2:recomputed:reentrant", "2x2:recomputed:other", "2x2:unused_weights"),
        *("2x2:second_derivative", "2x2:optimizer_after_module:early", "2x2:optimizer_after_module:late"),
        *("2x2:from_meta:mlp", *cases("2x2:from_meta:llama", "2x2:from_meta:gpt2")),
        *cases("2x2:compiled", marks=full),
    ],
)
def test_weights_and_norms_are_those_of_one_process(on_ranks):
    assert max(on_ranks) < 1e-6


@pytest.mark.parametrize(
    ("case", "dtype", "least", "most"),
    [
        ("2x2:precision:64-true", "float64", 0, 1e-12),
        ("2x2:precision:bf16-mixed", "float32", 1e-5, 0.03),
        ("2x2:precision:bf16-true", "bfloat16", 1e-5, 0.1),
    ],
)
def test_precisions(on_ranks, dtype, least, most):
    assert all(found == f"torch.{dtype}" and least <= distance < most for found, distance in on_ranks), on_ranks


@pytest.mark.parametrize("case", ["2x2:overflow_on_one_rank"])
def test_an_overflow_in_one_shard_makes_all_ranks_skip_the_step(on_ranks):
    assert all(moved == 0 and scale == 2 and distance < 1e-3 for moved, scale, distance in on_ranks), on_ranks


@slow
@pytest.mark.parametrize(("case", "share"), [("2x2:shares", 1 / 2), ("1x4:shares", 1 / 4), ("2x2:shares:data", 1 / 4)])
def test_each_rank_holds_its_share_of_weights_gradients_and_optimizer_state(on_ranks, share):
    assert on_ranks == pytest.approx([share] * 4, abs=0.01)


@pytest.mark.parametrize("case", ["2x2:collectives"])
def test_a_split_output_saves_a_gather_each_way(on_ranks):
    assert on_ranks == [[4, 2]] * 4


@pytest.mark.parametrize("case", ["2x2:peak_from_meta"])
def test_a_model_from_the_meta_device_is_whole_one_layer_at_a_time(on_ranks):
    assert on_ranks == [1] * 4


@pytest.mark.parametrize("case", cases("2x2:generates"))
def test_generating_gives_the_tokens_of_one_process(on_ranks):
    assert on_ranks == [True] * 4


@pytest.mark.parametrize(
    "case",
    ["2x2t:batches:setup", *(f"2x2:batches:{how}" for how in ("setup", "workers", "loader", "dataset", "stream"))],
)
def test_the_ranks_of_a_data_shard_get_the_same_batches(on_ranks, case):
    shards, samples, noise = on_ranks[0]
    assert shards == ([0, 1, 0, 1] if case.startswith("2x2t") else [0, 0, 1, 1])
    assert {each for part in samples for each in part} == set(range(11))
    for seen in (samples, noise):
        assert [seen.index(each) for each in seen] == [shards.index(each) for each in shards]


@pytest.mark.parametrize("case", ["2x2:dropout_and_batch_norm"])
def test_replicas_do_not_drift_apart(on_ranks):
    assert on_ranks == [0] * 4


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("2x2:wrong_split_output:softmax", "the input of down_proj changes"),
        ("2x2:wrong_split_output:heads", "the input of down_proj changes"),
        ("2x2:wrong_split_output:fixed_width", "the model fails"),
        ("2x2:wrong_split_output:whole_gate", "also depends on a tensor that is whole"),
        ("2x2:optimizer_after_module:never_passed", "would train nothing"),
        ("2x2:refused:other_model", "Rank 1 has another MLP"),
        ("2x2:refused:dead_rule", "matches nothing"),
        ("2x2:refused:own_sampler", "splits the data 4 ways"),
        ("2x2:refused:copy", "cannot be copied"),
        ("2x2:refused:twice", "already sharded"),
        ("2x2:refused:assign", "assign=True"),
        ("2x2:refused:bad_id", "index out of range"),
        ("2x2:alone:state_dict", "went past it"),
        ("2x2:alone:norm", "went past it"),
    ],
)
def test_a_mistake_is_an_error_on_every_rank(on_ranks, message):
    assert all(message in each for each in on_ranks), on_ranks
