"""Recorded programs under `--accelerator gpu`. The simulator computes with the CPU's kernels, so their results hold."""

import sys

import pytest

from support import COMMAND, ROOT, execute
from support.cards import ALL_CARDS, IS_SIMULATED, ONE_CARD, two_cards

pytestmark = [pytest.mark.gpu, two_cards, pytest.mark.skipif(not IS_SIMULATED, reason="a real card rounds differently")]

FOLDER = ROOT / "tests" / "conformance"
# The other programs feed the model CPU tensors, print their device, or ask for gloo.
ON_ONE_CARD = "v15_import_paths v16_class_shapes v17_custom_checkpoint_io v17_numpy_float64_batches v18_seeds"
ON_TWO_CARDS = """
    v15_cluster_environment v15_ddp_without_run v15_spawn_plugin_reseeds v15_strategy_in_plugins v16_ddp_sample_order
    v16_default_strategy_spawns v17_custom_sampler v17_sample_order v17_save_on_rank_zero v17_spawn_strategy_by_position
    v18_collectives_and_stream v18_default_spawn_continues v18_lightning_lite_accumulation v18_sample_order
    v19_fabric_script v19_sample_order v19_spawn_object_batch_sampler
"""
QUICK = ("v17_numpy_float64_batches", "v18_lightning_lite_accumulation")
CASES = {**dict.fromkeys(ON_ONE_CARD.split(), ONE_CARD), **dict.fromkeys(ON_TWO_CARDS.split(), ALL_CARDS)}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.full) for case in CASES]
)
def test_old_program_prints_its_recorded_result_on_cards(case):
    cards = ["env", *(f"{name}={value}" for name, value in CASES[case].items())]
    command = [*cards, *COMMAND, "run", "--lightning", "{release}", "--accelerator", "gpu"]
    finished = execute([sys.executable, FOLDER / "check.py", "--only", case, "--", *command], ROOT)
    assert finished.stdout == "1 passed, 0 failed\n"
