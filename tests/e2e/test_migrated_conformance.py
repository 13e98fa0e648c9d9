"""The recorded programs after `migrate`, under plain Python. None may differ without a finding."""

import re
import shutil
import sys

import pytest

from support import ROOT, execute
from support.migrating import command

FOLDER = ROOT / "tests" / "conformance"
CASES = sorted(path.stem for path in FOLDER.glob("cases/*.py"))
TRAINER_CASES = sorted(path.stem for path in FOLDER.glob("trainer/*.py"))
# The quick run has one case for each helper, and one that starts ranks.
QUICK = (
    *("v15_argparse_flags", "v16_ddp_sample_order", "v16_wrapper_state_dict", "v17_numpy_float64_batches"),
    *("v17_save_on_rank_zero", "v18_seeds", "t10_flags_and_adversary", "t15_resume_from_checkpoint"),
    *("t16_optimizer_frequencies", "t19_shuffled_with_noise", "t14_stopping_resuming_and_testing"),
)
# What is left to do by hand: the code of a finding, and the text of the line that is responsible.
BY_HAND = {
    "t11_builtin_metrics": ("FC500", "Accuracy()"),
    "t14_averaged_weights_and_callbacks": ("FC566", "__version__"),
    "t16_several_loaders": ("FC561", "def get_progress_bar_dict"),
    "v15_accelerator_object": ("FC505", "CPUAccelerator("),
    "v15_cluster_environment": ("FC550", "def master_address"),
    "v17_import_paths": ("FC505", "import_module("),
    "v18_import_paths": ("FC505", "import_module("),
    "v15_ddp_without_run": ("FC553", "setup_environment()"),
    "v15_lbfgs_closure": ("FC526", "optimizer.step("),
    "v16_class_shapes": ("FC504", "class WithoutRun"),
    "v17_ranks_before_run": ("FC558", "TORCHELASTIC"),
    "v15_import_paths": ("FC501", "atomic_save("),
    "v16_constructor_and_seeds": ("FC554", "cudnn.benchmark"),
    "v16_misconfiguration_errors": ("FC505", "precision=8"),
    "v17_ddp_training_step": ("FC553", "barrier()"),
    "v17_nested_wrappers": ("FC522", "temperature"),
    "v18_error_types": ("FC505", "precision=8"),
    "v18_sample_order": ("FC556", "world_size"),
    "v19_fabric_launch_function": ("FC556", "world_size"),
    "v19_lite_on_fabric": ("FC522", "model.seen"),
    "v19_sample_order": ("FC556", "world_size"),
}


# What is left in these does not change what they print.
HARMLESS = ("t14_averaged_weights_and_callbacks", "t16_several_loaders", "v16_misconfiguration_errors")


def migrated(case, folder, *options):
    for path in FOLDER.glob(f"*/{case}.*"):
        shutil.copy(path, folder)
    script = folder / f"{case}.py"
    release = re.search(r"# lightning: (\d\.\d+)", script.read_text())[1]
    arguments = ["migrate", "--lightning", release, "--write", *options, script]
    result, text = command(*arguments), script.read_text()
    command(*arguments)
    assert script.read_text() == text, "a second run changed it"
    return result, text


def prints_its_recorded_result(folder):
    finished = execute([sys.executable, FOLDER / "check.py", "--cases", folder, "--", sys.executable], folder)
    assert finished.stdout == "1 passed, 0 failed\n"


def some_quick(cases, quick):
    return [pytest.param(case, marks=pytest.mark.slow if case in quick else pytest.mark.full) for case in cases]


@pytest.mark.parametrize(
    "case", some_quick([case for case in CASES + TRAINER_CASES if case in HARMLESS or case not in BY_HAND], QUICK)
)
def test_plain_lightning_gives_the_recorded_result(tmp_path, case):
    result, text = migrated(case, tmp_path)
    assert result.exit_code == (case in BY_HAND), result.output
    assert "fabric_compat" not in text
    prints_its_recorded_result(tmp_path)


@pytest.mark.parametrize("case", BY_HAND)
def test_the_rest_have_a_finding_at_the_responsible_line(tmp_path, case):
    result, text = migrated(case, tmp_path)
    found = re.findall(r"\.py:(\d+):\d+ (FC\d+)", result.stdout)
    code, responsible = BY_HAND[case]
    assert result.exit_code == 1
    assert any(found == code and responsible in text.splitlines()[int(line) - 1] for line, found in found), (
        result.output
    )
    assert f"# TODO({code})" in text


@pytest.mark.parametrize("case", some_quick(CASES, ("v16_wrapper_state_dict", "v18_seeds")))
def test_our_lite_gives_the_recorded_result(tmp_path, case):
    migrated(case, tmp_path, "--to", "lite")
    prints_its_recorded_result(tmp_path)
