"""`fabric-compat explain`."""

import sys

import pytest

from support import COMMAND, execute, write


@pytest.fixture
def explain(tmp_path):
    (tmp_path / ".git").mkdir()
    return lambda words: execute([*COMMAND, "explain", *words.split()], tmp_path, env={"FABRIC_COMPAT_LIGHTNING": None})


def test_the_call_comes_first_and_the_notes_are_comments(explain):
    finished = explain("--gpus 2 --precision 16 --strategy ddp_spawn")
    assert finished.code == 0
    assert finished.stdout.splitlines() == [
        'Fabric(accelerator="cuda", strategy="ddp_spawn", devices=2, precision="16-mixed")',
        '# FC101 `gpus=2` was removed. Use `accelerator="cuda", devices=2`.',
        '# FC103 `precision=16` is an old spelling. Use `precision="16-mixed"`.',
    ]
    assert finished.stderr.startswith("fabric-compat: default behaviour (")


@pytest.mark.parametrize(
    ("words", "arguments", "codes"),
    [
        ("", 'accelerator="cpu"', "FC110"),
        ("--lightning 2", "", ""),
        ("--gpus None --accelerator cpu", 'accelerator="cpu"', ""),
        ("--gpus -1 --strategy ddp", 'accelerator="cuda", strategy="ddp", devices=-1', "FC101"),
        ("--gpus 3,", 'accelerator="cuda", devices=[3]', "FC101"),
        ("--gpus [0,1] --devices 4 --lightning 1.9", 'accelerator="cuda", devices=[0, 1]', "FC101 FC106"),
        ("--tpu_cores 3, --precision bf16", 'accelerator="tpu", devices=[2], precision="bf16-true"', "FC102 FC103"),
        ("--devices 2 --lightning 1.6", 'accelerator="cpu", strategy="ddp_spawn", devices=2', "FC110 FC111"),
        ("--plugins ddp --num-nodes 2", 'accelerator="cpu", strategy="ddp", num_nodes=2', "FC105 FC110"),
    ],
)
def test_translations(explain, words, arguments, codes):
    call, *notes = explain(words).stdout.splitlines()
    assert call == f"Fabric({arguments})"
    assert [note.split()[1] for note in notes] == codes.split()


def test_the_project_s_table_chooses_the_release(explain, tmp_path):
    write(tmp_path / "pyproject.toml", '[tool.fabric-compat]\nlightning = "1.9"')
    finished = explain("--devices 2")
    assert finished.stdout.splitlines()[0] == 'Fabric(accelerator="cpu", devices=2)'
    assert finished.stderr == "fabric-compat: Lightning 1.9 behaviour (from [tool.fabric-compat] in pyproject.toml)\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--strategy ddp_spwan", "Did you mean 'ddp_spawn'?"),
        ("--accelerator ddp", 'Pass strategy="ddp"'),
        ("--strategy ddp_sharded --lightning 1.9", "removed in Lightning 1.9"),
        ("--gpus two", 'gpus="two" is not a count'),
        ("--tpu-cores 9,", "one core from [1] to [8]"),
        ("--precision 17", "precision=17 is not a precision"),
        ("--num-nodes 0", "num_nodes=0"),
        ("--lightning 0.9", "Choose from 1.0"),
        ("--gpu 2", "--gpus"),
    ],
)
def test_errors_are_short_and_name_the_cause(explain, words, cause):
    finished = explain(words)
    assert (finished.code, finished.stdout) == (2, "")
    assert cause in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    "words",
    [
        "--accelerator auto --strategy deepspeed_stage_2 --precision 16",
        "--tpu-cores 8 --strategy tpu_spawn",
        "--strategy dp --devices 2 --lightning 1.5",
        "--strategy nonsense",
        "FC101",
        "--help",
    ],
)
def test_torch_is_not_imported(tmp_path, words):
    finished = execute([sys.executable, "-X", "importtime", *COMMAND[1:], "explain", *words.split()], tmp_path)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in finished.stderr.splitlines()}
    assert "fabric_compat" in packages
    assert packages.isdisjoint({"torch", "lightning", "pytorch_lightning", "numpy"})
