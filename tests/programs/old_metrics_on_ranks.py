"""Old metrics on two spawned ranks. Each value is printed beside that of one process which saw all the batches."""

import json
import sys
from pathlib import Path

import torch
import torchmetrics as tm
from pytorch_lightning.lite import LightningLite

sys.path.insert(0, str(Path(__file__).parent.parent / "bridge_cases"))
from torchmetrics_inputs import describe, make_batch


class TopTwo(tm.Accuracy):
    def __init__(self):
        super().__init__(top_k=2)


class MyPSNR(tm.PeakSignalNoiseRatio):
    pass


def build_metrics():
    macro = {"average": "macro", "num_classes": 3}
    return [
        ("scores", tm.Accuracy()),
        ("binary", tm.Accuracy(compute_on_step=False)),
        ("multilabel", tm.Accuracy(subset_accuracy=True)),
        ("scores", TopTwo()),
        ("scores", tm.MetricCollection([tm.Precision(**macro, ignore_index=0), tm.Recall(**macro), tm.F1(**macro)])),
        ("pixels", tm.Recall(**macro, mdmc_average="samplewise")),
        ("pixels", tm.IoU(3)),
        ("scores", tm.AUROC(3)),
        ("binary", tm.ROC()),
        ("scores", tm.CalibrationError()),
        ("scores", tm.HingeLoss()),
        ("labels", MyPSNR()),
    ]


class Score(LightningLite):
    def run(self, pickled):
        rows = []
        for seeds_by_rank in ([[1, 2], [3]], [[], [1, 2]]):
            for is_set_up in (False, True):
                for kind, original in pickled:
                    metric, alone = original.clone(), original.clone()
                    if is_set_up:
                        self.setup_metrics(metric)
                    for seed in seeds_by_rank[self.global_rank]:
                        metric(*make_batch(kind, seed))
                    for seed in seeds_by_rank[0] + seeds_by_rank[1]:
                        alone.update(*make_batch(kind, seed))
                    for module in alone.modules():
                        module._to_sync = False
                    rows.append([type(metric).__name__, describe(metric.compute()), describe(alone.compute())])
        psnr = pickled[-1][1].clone()(*make_batch("labels", 1))
        rows.append(["unpickled subclass", describe(psnr), describe(tm.PSNR()(*make_batch("labels", 1)))])
        model = torch.nn.ModuleDict({"accuracy": tm.Accuracy(), "top": TopTwo(), "f1": tm.F1()})
        model["accuracy"].update(*make_batch("scores", 1))
        self.save({"model": model}, "model.pt")
        self.barrier()
        loaded = self.load("model.pt")["model"]["accuracy"]
        rows.append(["loaded", describe(loaded.compute()), describe(model["accuracy"].compute())])
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    Score(accelerator="cpu", devices=2, strategy="ddp_spawn").run(build_metrics())
