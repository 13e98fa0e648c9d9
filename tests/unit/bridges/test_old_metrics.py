"""The old torchmetrics classes, used directly."""

import pytest
import torch
import torchmetrics

from fabric_compat.bridges.torchmetrics import _count_metrics, _functions


@pytest.mark.parametrize("seed", range(5))
def test_batches_add_up_to_the_value_of_all_samples(seed):
    generator = torch.Generator().manual_seed(seed)
    preds, target = torch.rand(30, 4, generator=generator), torch.randint(4, (30,), generator=generator)
    metric = _count_metrics.F1Score(4, average="weighted")
    for batch in zip(preds.split(seed + 1), target.split(seed + 1), strict=True):
        metric(*batch)
    today = torchmetrics.functional.f1_score(preds, target, "multiclass", num_classes=4, average="weighted")
    torch.testing.assert_close(metric.compute(), today)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _functions.accuracy(torch.rand(3), torch.rand(3)), r"shape \(3,\) \(torch.float32\).*as integers"),
        (lambda: _functions.recall(torch.eye(3), torch.tensor([0, 1, 5])), "holds 5. Pass labels below 3"),
        (lambda: _count_metrics.Precision(average="macro"), "needs `num_classes`"),
        (lambda: _count_metrics.Accuracy(num_labels=3), "num_labels"),
        (
            lambda: _count_metrics.Recall(3, 0.5, "macro", "samplewise")(torch.eye(3), torch.arange(3)),
            "Remove `mdmc_average`",
        ),
    ],
)
def test_bad_input_is_refused_with_the_way_out(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_metric_in_a_later_format_is_refused():
    metric = _count_metrics.Accuracy()
    with pytest.raises(ValueError, match=r"format 2\. Upgrade fabric-compat"):
        metric.__setstate__(metric.__getstate__() | {"_pickle_format": 2})
