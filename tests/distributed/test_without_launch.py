"""A 1.9 script that never calls `launch`, and what it sees on two ranks. The values are those of the real 1.9.5."""

import json
import sys

import pytest

from support import PROGRAMS, execute, free_port, run

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")

SCRIPT = PROGRAMS / "without_start.py"
SPLIT = {"ranks": [[0, 2], [1, 2]], "samples": [[0, 2, 4, 6], [1, 3, 5, 7]]}
TWO_RANKS = {"LT_CLI_USED": "1", "LT_ACCELERATOR": "cpu", "LT_STRATEGY": "ddp", "LT_DEVICES": "2", "LT_NUM_NODES": "1"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    options = ["--lightning", "1.9", "--accelerator", "cpu", "--strategy", "ddp", "--devices", 2]
    return run(*options, SCRIPT, "{}", "all", cwd=tmp_path_factory.mktemp("job")).result


def test_the_options_start_the_ranks_and_each_gets_its_own_samples(job):
    assert job.items() >= {**SPLIT, "started_by_constructor": True}.items()


@pytest.mark.full
def test_a_script_that_names_its_devices_starts_the_ranks_when_it_needs_them(tmp_path):
    finished = run("--lightning", "1.9", SCRIPT, json.dumps({"devices": 2}), cwd=tmp_path)
    assert finished.result == {**SPLIT, "started_by_constructor": False}


@pytest.mark.full
@pytest.mark.parametrize(
    ("has_torchrun", "variables", "arguments"),
    [(True, TWO_RANKS, {}), (False, TWO_RANKS, {}), (True, {}, {"devices": 2}), (True, {}, {})],
    ids=["old command", "variables", "torchrun", "torchrun without devices"],
)
def test_torchrun_and_the_variables_of_the_old_command(tmp_path, has_torchrun, variables, arguments):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    words = ["-m", "fabric_compat", "run", "--lightning", "1.9", SCRIPT, json.dumps(arguments)]
    finished = execute([sys.executable, *(torchrun if has_torchrun else ()), *words], tmp_path, env=variables)
    assert finished.result == {**SPLIT, "started_by_constructor": bool(variables)}
    assert ("FC409" in finished.stderr) == (not variables and not arguments)


# Each entry is the mean of 1 and 2 and what the argument holds afterwards, for integers and then for floats.
LEAVES_SUM = [[1.5, 3], [1.5, 3.0]]
IN_PLACE = [[1.5, 1], [1.5, 1.5]]
CUT = [[1, 1], [1.5, 1.5]]


def test_the_mean_of_integers_is_not_cut(job):
    assert job["means"] == LEAVES_SUM
    assert job["overridden_means"] == [[3.0, 3], [3.0, 3.0]]


def test_the_means_of_lite_all_reduce_and_of_the_strategys_all_reduce_and_reduce(job):
    assert job["means_by_release"] == {
        "1.5": [IN_PLACE, IN_PLACE, LEAVES_SUM],
        "1.9": [IN_PLACE, LEAVES_SUM, LEAVES_SUM],
        "default": [IN_PLACE, IN_PLACE, LEAVES_SUM],
        "2": [CUT, CUT],
    }


def test_the_parts_are_instances_of_the_classes_that_the_program_imported(job):
    assert job["classes"] == [
        *("DDPStrategy", "ParallelStrategy", "Accelerator", "CPUAccelerator", "Precision", "DoublePrecision"),
        *("ClusterEnvironment", "CheckpointIO", "TorchCheckpointIO", "Precision"),
    ]


def test_a_nested_lightning_module_knows_its_device_and_dtype(job):
    assert job["properties"] == ["cpu torch.float16", "cpu torch.float64", "meta torch.float64"]


def test_subclasses_and_static_methods_of_the_old_parts(job):
    assert (job["own_accelerator"], job["own_autocast"], job["tpu"]) == ("cpu", "torch.float32", [8, [3]])
    assert job["older_subclasses"] == [2, ["cpu"]]


@pytest.mark.parametrize("key", ["steps", "steps_with_bucket_views"])
def test_a_method_is_named_once_exactly_if_the_ranks_end_up_with_different_gradients(job, key):
    assert {name: said for name, (said, is_same) in job[key].items() if said or not is_same} == {
        "step": ["`Net.step()`"],
        "call_self": ["`Net.call_self()`"],
        "step_and_backward": ["`Net.step_and_backward()`"],
        "after_forward": ["`Net.step()`"],
    }
    assert all(bool(said) != is_same for said, is_same in job[key].values())
