"""A checkpoint that an earlier version of this package wrote still restores."""

import pickle
import shutil

from torch.testing import assert_close

from compat.samples.write_checkpoint_sample import sample_run
from support import SAMPLES

SAMPLE = SAMPLES / "format-1" / "run"


def test_the_sample_of_format_1_continues_without_any_unpickling(tmp_path, monkeypatch):
    expected = sample_run(tmp_path / "whole", 8)
    for name in ("load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_close(sample_run(shutil.copytree(SAMPLE, tmp_path / "run"), 8, seed=1), expected)
