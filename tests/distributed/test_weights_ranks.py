"""`load_hf_weights` on real ranks, under each engine."""

import pytest

from support import PROGRAMS, run

ENGINES = ("ddp", "ddp_sharded", "fsdp", "fsdp_blocks", "zero1", "zero2", "zero3")
TRAINED = [f"{each}:trained" for each in ENGINES]
SLICED = [f"ddp:{each}" for each in ("rows", "columns", "two_axes", "three_axes", "fully_sharded")]
ON_A_MESH = [f"{rules}:{build}" for rules in ("split", "over_data") for build in ("on_a_mesh", "from_meta")]
REFUSED = {
    **{f"{each}:misfit": "in the model and" for each in ("fsdp", "zero3")},
    "ddp:partial": "Only Shard and Replicate",
    "ddp:sharded_export": "is sharded. Gather it",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = [*TRAINED, *SLICED, *ON_A_MESH, *REFUSED, "ddp:on_one_rank"]
    return run(PROGRAMS / "weights_cases.py", 2, *cases, cwd=tmp_path_factory.mktemp("ranks")).result


def assert_sliced(ranks):
    assert not isinstance(ranks, str), ranks
    for rank in ranks:
        assert rank["distance"] == 0
        assert rank["read"] == rank["held"] < rank["whole"]
        assert rank.get("after a step", 0) < 1e-5


@pytest.mark.slow
@pytest.mark.deepspeed
class TestOnTwoRanks:
    @pytest.mark.parametrize("name", TRAINED)
    def test_training_goes_on_from_the_loaded_weights(self, results, name):
        assert results[name] == pytest.approx([0, 0], abs=1e-5)

    @pytest.mark.parametrize("name", [*SLICED, *ON_A_MESH])
    def test_each_rank_reads_its_slice_and_no_more(self, results, name):
        assert_sliced(results[name])

    @pytest.mark.parametrize("name", REFUSED)
    def test_every_rank_refuses(self, results, name):
        assert [REFUSED[name] in each for each in results[name]] == [True, True], results[name]

    def test_loading_on_one_rank_would_part_the_copies(self, results):
        assert "`load_hf_weights` needs every rank" in results["ddp:on_one_rank"][0]


@pytest.mark.full
def test_a_mesh_of_two_by_two(tmp_path):
    cases = ["ddp:two_axes", "ddp:rows", "ddp:fully_sharded_columns", "split:from_meta", "both:from_meta"]
    found = run(PROGRAMS / "weights_cases.py", 4, *cases, cwd=tmp_path).result
    for name in cases:
        assert_sliced(found[name])
