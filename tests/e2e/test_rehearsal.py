"""A program written for GPUs, under `--accelerator cpu`."""

import pytest

from support import PROGRAMS, run


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    options = ["--accelerator", "cpu", "--lightning", "1.7"]
    folder = tmp_path_factory.mktemp("rehearsal")
    return run(*options, PROGRAMS / "rehearsal.py", cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}).result


def test_every_spelling_runs_on_the_cpu(rehearsal):
    failures = [f"{name}: {error}" for name, error in rehearsal["errors"].items() if error]
    assert rehearsal["errors"] and not failures, "\n".join(failures)


def test_each_spelling_is_warned_of_once_in_the_program(rehearsal):
    assert {file for file, _ in rehearsal["warnings"]} == {str(PROGRAMS / "rehearsal.py")}
    redirected = [message.split("`")[1] for _, message in rehearsal["warnings"] if message.startswith("FC302")]
    assert len(redirected) == len(set(redirected))
    assert {'.to("cuda")', 'device="cuda"', 'autocast("cuda")', "torch.cuda.synchronize"} <= set(redirected)


def test_the_advice_is_for_the_gpu_program(rehearsal):
    messages = {message[:5]: message for _, message in rehearsal["warnings"]}
    assert 'Fabric(accelerator="cuda", devices=1, precision="16-mixed")' in messages["FC100"]
    assert 'Use `precision="16-mixed"`' in messages["FC103"]
    assert messages["FC320"].startswith("FC320 `precision=16` runs in 32 bits")
