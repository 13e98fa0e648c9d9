"""Real torch-xla on its CPU backend, against plain torch. Nothing here has run on a TPU."""

import json

import pytest

from fabric_compat.translate import translate
from support import PROGRAMS, run, write

pytestmark = pytest.mark.xla

REHEARSAL = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}


@pytest.fixture(scope="module")
def one_core(tmp_path_factory):
    return run(PROGRAMS / "xla_one_core.py", cwd=tmp_path_factory.mktemp("xla"), env=REHEARSAL).result


@pytest.fixture(scope="module")
def two_cores(tmp_path_factory):
    return run(PROGRAMS / "xla_two_cores.py", cwd=tmp_path_factory.mktemp("xla"), env=REHEARSAL).result


@pytest.mark.parametrize(
    ("form", "device"),
    [
        *(
            (form, "xla:0")
            for form in ("tpu_cores=1", "accelerator", "TPUSpawnStrategy", "TPUPrecisionPlugin", "native")
        ),
        ("tpu_cores=[1]", "xla:0"),
        ("tpu_cores=[2]", "xla:1"),
        ("SingleTPUStrategy(2)", "xla:1"),
    ],
)
def test_one_core_trains_like_plain_torch(one_core, form, device):
    expected = {"error": pytest.approx(0, abs=1e-6), "device": device, "dtype": "torch.float32", "tied": True}
    assert one_core[form] == expected


@pytest.mark.parametrize("form", ["TPUBf16PrecisionPlugin", "precision=bf16", "precision=16"])
def test_bf16_is_really_bf16(one_core, form):
    assert one_core[form]["dtype"] == "torch.bfloat16"
    assert one_core[form]["tied"]
    assert 1e-4 < one_core[form]["error"] < 2e-2


@pytest.mark.parametrize("case", ["moved_first", "scheduled", "two_models_with_one_optimizer"])
def test_an_optimizer_from_before_the_move_trains(one_core, case):
    assert one_core[case] < 1e-6


def test_an_optimizer_that_would_train_nothing_is_refused(one_core):
    assert "would train nothing" in one_core["moved_by_hand"]


def test_save_writes_cpu_tensors_and_the_run_resumes(one_core):
    assert one_core["resumed"] == {"error": pytest.approx(0, abs=1e-6), "stored on": ["cpu"]}


def test_batches_arrive_on_the_device(one_core):
    assert one_core["batches"] == ["xla:0", "xla:0"]


def test_several_cores_are_launched_by_torch_xla_on_all_devices(two_cores):
    assert two_cores["launches"] == [{"start_method": "fork"}]
    assert (two_cores["returned by"], two_cores["saved by"]) == (0, 0)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_of_several_cores_has_its_own_samples_and_the_same_results(two_cores, rank):
    assert two_cores["ranks"][rank] == {
        "rank": rank,
        "world size": 2,
        "device": f"xla:{rank}",
        "samples": [[rank, rank + 2], [rank + 4, rank + 6]],
        "error": pytest.approx(0, abs=1e-6),
        "own weight": rank,  # Fabric 2 would copy core 0's, which no old release did.
        "gathered number": [0, 1],
        "gathered row": [[0, 7], [1, 7]],
        "mean": 0.5,
        "broadcast": {"from": "rank one"},
    }


def test_save_runs_the_pending_work_of_every_core(two_cores):
    assert two_cores["pending"] == [[True, False]] * 2


@pytest.mark.parametrize("kind", ["Checkpoint", "MultihostCheckpoint"])
def test_a_preempted_run_resumes_exactly_on_one_core_and_on_several(one_core, two_cores, kind):
    for runs in (one_core["resuming"], *two_cores["runs"]):
        assert runs[kind]["stopped after"] == 2
        assert runs[kind]["resumed"] == runs[kind]["straight"]


def test_a_registered_loader_and_a_save_change_no_random_number(two_cores):
    plain, registered = two_cores["draws"]
    assert registered == plain
    assert len(set(plain)) == 6


def test_each_core_is_a_host_of_its_own(two_cores):
    assert two_cores["folders"] == ["MultihostCheckpoint-0", "MultihostCheckpoint-1"]


def test_a_pod_is_built_with_the_strategy_for_several_cores(monkeypatch):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import XLAStrategy

    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("CPU_NUM_DEVICES", "8")
    arguments = translate(tpu_cores=8, num_nodes=4).arguments
    assert str(arguments) == 'Fabric(accelerator="tpu", devices=8, num_nodes=4)'
    strategy = Fabric(**arguments.build()).strategy
    assert isinstance(strategy, XLAStrategy)
    assert strategy.num_processes == 8


EIGHT_CORES = """
    from pytorch_lightning.lite import LightningLite

    class Program(LightningLite):
        def run(self):
            print("RESULT", f'"{self.device}"')

    Program(tpu_cores=8).run()
"""


def test_a_program_for_eight_cores_is_rehearsed_on_one(tmp_path):
    script, backend = write(tmp_path / "train.py", EIGHT_CORES), {"PJRT_DEVICE": "CPU"}
    assert "Rehearse with `fabric-compat run --devices 1`" in run(script, cwd=tmp_path, env=backend).stderr
    rehearsed = run("--devices", "1", script, cwd=tmp_path, env=backend)
    assert rehearsed.result == "xla:0"
    assert "the TPU is simulated on the CPU" in rehearsed.stderr


@pytest.mark.parametrize("backend", [None, "CPU"])
def test_no_metadata_server_is_asked_off_a_tpu_host(tmp_path, backend):
    expected = [
        ({}, "cpu"),
        ({"release": "2"}, "cpu"),
        ({"accelerator": "auto"}, "cpu"),
        ({"accelerator": "auto", "devices": 2, "strategy": "ddp"}, "cpu"),
        ({"accelerator": "cuda"}, "no such GPU"),
        ({"gpus": 1}, "no such GPU"),
        ({"tpu_cores": 1}, "xla" if backend else "set PJRT_DEVICE=CPU"),
        ({"accelerator": "tpu"}, "xla" if backend else "set PJRT_DEVICE=CPU"),
    ]
    calls = json.dumps([keywords for keywords, _ in expected])
    environment = {"PJRT_DEVICE": backend, "CUDA_VISIBLE_DEVICES": ""}
    result = run(PROGRAMS / "xla_metadata.py", calls, cwd=tmp_path, env=environment).result
    assert result["stock"]["questions"] > 0, "the stub is not where torch-xla asks"
    for found, (keywords, outcome) in zip(result["ours"], expected, strict=True):
        assert found["questions"] == 0, keywords
        assert outcome in found["outcome"]


def test_an_old_trainer_on_one_core_has_the_losses_of_plain_torch(tmp_path):
    result = run("--lightning", "1.6", PROGRAMS / "trainer_job.py", "tpu_cores=1", cwd=tmp_path, env=REHEARSAL).result
    assert result["ran_in"] == ["xla", "torch.float32"]
    assert result["losses"] == pytest.approx(result["expected"], rel=1e-5)
