"""Old metrics that an earlier version of this package pickled still open."""

import torch

from fabric_compat import Lite
from support import SAMPLES


def test_metrics_that_were_pickled_in_format_1_continue():
    entries = Lite(accelerator="cpu").load(SAMPLES / "old-metrics-1" / "metrics.pt")
    assert len(entries) == 24
    for entry in entries:
        entry["metric"].update(*entry["next_batch"])
        torch.testing.assert_close(entry["metric"].compute(), entry["value"])
