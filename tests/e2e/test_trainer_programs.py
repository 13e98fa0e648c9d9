"""What an old Trainer accepts, warns of and refuses, and when the Trainer stays Lightning's own."""

import shutil
from functools import cache

import pytest

from support import PROGRAMS, ROOT, run, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainer programs")]
NAMING_THE_TRAINER = """\
    import json
    import pytorch_lightning as pl

    trainer = pl.Trainer({flags})
    is_stock = all(cls.__module__.startswith(("pytorch_lightning", "builtins")) for cls in type(trainer).__mro__)
    print("RESULT", json.dumps([is_stock, trainer.precision, hasattr(pl.LightningModule, "summarize")]))
"""


@pytest.fixture(scope="module")
def try_cases(tmp_path_factory):
    @cache
    def run_cases(release, package="pytorch_lightning"):
        program = PROGRAMS / "trainer_cases.py"
        return run("--lightning", release, program, package, cwd=tmp_path_factory.mktemp("cases")).result

    return run_cases


@pytest.fixture(params=[("1.0", "pytorch_lightning"), ("1.9", "lightning.pytorch")], ids=" ".join)
def cases(request, try_cases):
    return try_cases(*request.param)


def get_value(case):
    assert "error" not in case, case["error"]
    return case["value"]


def test_todays_spellings_work_under_an_old_release(cases):
    hooks = ["configure_gradient_clipping", "on_before_optimizer_step", "on_train_batch_end", "optimizer_step"]
    assert get_value(cases["todays_spellings"]) == [hooks, 8]
    assert cases["todays_spellings"]["codes"] == []
    assert get_value(cases["todays_objects"]) == [True, "torch.float64"]
    assert get_value(cases["todays_tuner"]) == [5, 12, 12]


def test_the_trainer_can_be_subclassed_and_pickled(cases):
    assert get_value(cases["subclass_and_pickle"]) == ["mine", True, 4, 4]


def test_a_checkpoint_with_plain_objects_loads_and_resumes(cases):
    assert get_value(cases["checkpoint_with_objects"]) == 8


def test_the_oldest_releases_log_one_name_with_changing_options(try_cases):
    assert get_value(try_cases("1.0")["one_name_logged_with_two_sets_of_options"]) == 2.0


def test_the_cli_reads_an_old_configuration_file(try_cases):
    assert get_value(try_cases("1.4")["old_configuration_file"]) == [0.25, 8, ["epoch=1-step=7.ckpt"]]


@pytest.mark.parametrize(
    ("name", "release", "code"),
    [
        ("logging_under_accumulation", "1.0", "FC326"),
        ("checkpoint_beside_model", "1.4", "FC323"),
        ("hook_that_is_never_called", "1.4", "FC561"),
        pytest.param("second_fit", "1.1", "FC411", marks=pytest.mark.full),
    ],
)
def test_what_is_not_reproduced_has_a_warning(try_cases, name, release, code):
    assert get_value(try_cases(release)[name]) is None
    assert code in try_cases(release)[name]["codes"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("truncated_bptt_on_the_model", "Model.truncated_bptt_steps was removed"),
        ("custom_loop", "TrainingEpochLoop"),
        ("overridden_step_of_the_trainer", "Own overrides run_evaluation"),
        ("overridden_step_of_a_strategy", "Own overrides pre_dispatch"),
        ("tuning_flag", "Tuner"),
        ("result_object", "TrainResult"),
        ("two_optimizers_without_an_index", "needs an `optimizer_idx`"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_training(cases, name, words):
    assert words in cases[name]["error"]
    assert not cases[name]["has_trained"]


@pytest.mark.parametrize("options", [[], ["--lightning", "2"]], ids=["no pin", "release 2"])
def test_a_program_of_today_gets_lightnings_own_trainer(options, tmp_path):
    program = write(tmp_path / "train.py", NAMING_THE_TRAINER.format(flags="accelerator='cpu', logger=False"))
    assert run(*options, program, cwd=tmp_path).result == [True, "32-true", False]


@pytest.mark.parametrize(
    ("flags", "release"),
    [("distributed_backend=None", "1.4"), ("**json.loads('{\"weights_summary\": null}')", "1.6")],
    ids=["in the source", "at run time"],
)
def test_old_spellings_without_a_pin_select_a_release_that_had_them(flags, release, tmp_path):
    finished = run(write(tmp_path / "train.py", NAMING_THE_TRAINER.format(flags=flags)), cwd=tmp_path)
    assert finished.result == [False, 32, True]
    assert f"fabric-compat: Lightning {release} behaviour (implied by" in finished.stderr


def test_a_trainer_that_was_imported_before_install_says_so(tmp_path):
    source = """\
        from pytorch_lightning import Trainer
        import fabric_compat

        fabric_compat.install("1.5")
        Trainer(accelerator="cpu", logger=False)
    """
    finished = run(write(tmp_path / "train.py", source), cwd=tmp_path)
    assert "train.py:5: LiteDeprecationWarning: FC321 `Trainer` is Lightning 2's" in finished.stderr


def test_the_example_prints_what_it_printed_on_lightning_1_6(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    finished = run("--compile", "examples/trainer.py", cwd=tmp_path)
    assert finished.stdout.splitlines() == [
        "epoch 0: generator 0.6229, critic 1.3449",
        "epoch 1: generator 0.5686, critic 1.3188",
        "epoch 2: generator 0.5543, critic 1.3619",
        "96 steps",
    ]
    assert "FC324 `--compile` has no effect" in finished.stderr
    assert list(tmp_path.glob("runs/lightning_logs/version_0/events.out.tfevents.*"))
