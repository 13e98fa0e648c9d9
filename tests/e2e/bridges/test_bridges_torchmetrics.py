"""The bridges for torchmetrics give what torchmetrics 0.10 and 0.6 gave."""

import json

import pytest
import torchmetrics

from support import PROGRAMS, run, write
from support.bridging import Replay, assert_same, list_unused_bridges, read_recording

RECORDED = ("torchmetrics_0_10", "torchmetrics_0_6")


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    return {program: Replay(program, tmp_path_factory.mktemp(program)) for program in RECORDED}


@pytest.mark.parametrize(
    ("program", "name"), [(program, name) for program in RECORDED for name in read_recording(program)]
)
def test_case_gives_the_old_value(replays, program, name):
    replays[program].check(name, tolerance=1e-5)


def test_every_bridge_is_used_by_a_case(replays):
    unused = list_unused_bridges("torchmetrics", *replays.values())
    if "Dice" in vars(torchmetrics):  # It was removed in 1.7.
        unused = [old for old in unused if "dice" not in old.lower()]
    assert unused == []


@pytest.mark.slow
def test_ranks_give_the_value_of_one_process(tmp_path):
    finished = run("--lightning", "1.7", PROGRAMS / "old_metrics_on_ranks.py", cwd=tmp_path)
    assert finished.code == 0, finished.stderr
    for rank in range(2):
        rows = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert len(rows) == 50
        for index, (name, found, expected) in enumerate(rows):
            assert_same(found, expected, 1e-5, f"rank {rank}, row {index}, {name}")


@pytest.mark.full
def test_todays_calls_are_left_alone_and_hydra_gets_the_old_metric(tmp_path):
    pytest.importorskip("hydra")
    source = """
        import copy, json, sys, warnings
        import hydra.utils, pytest, torch, torchmetrics as tm

        class Mine(tm.Accuracy):
            pass

        preds, target = torch.tensor([0.2, 0.4, 3.0]), torch.tensor([0, 1, 1])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "FC6")
            metrics = [tm.Accuracy("binary"), tm.F1Score(task="multiclass", num_classes=3), Mine(task="binary")]
            metrics.append(copy.deepcopy(tm.image.PeakSignalNoiseRatio(1.0)))
            value = tm.functional.accuracy(preds, target, "binary").item()
            torch.jit.script(tm.MeanSquaredError())
            with pytest.raises(ValueError, match="binray"):
                tm.Accuracy("binray")
        assert "fabric_compat.bridges.torchmetrics._subclasses" not in sys.modules
        old = [hydra.utils.instantiate({"_target_": f"torchmetrics.{name}"}) for name in ("Accuracy", "F1")]
        names = [type(metric).__name__ for metric in metrics]
        print("RESULT", json.dumps([names, value, [metric(preds, target).item() for metric in old]]))
    """
    names, value, old = run("--lightning", "1.7", write(tmp_path / "today.py", source), cwd=tmp_path).result
    assert names == ["BinaryAccuracy", "MulticlassF1Score", "BinaryAccuracy", "PeakSignalNoiseRatio"]
    assert [value, *old] == pytest.approx([2 / 3] * 3)
