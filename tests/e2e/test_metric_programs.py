"""Metrics in programs under `run`, and on two XLA cores."""

import sys

import pytest

from support import PROGRAMS, execute, run, write
from support.metric_program import OLD_PROGRAM


@pytest.mark.full
def test_an_old_program_finds_the_class_under_run(tmp_path):
    """Its metrics are made before the spawn, which puts their states into shared memory."""
    assert run(write(tmp_path / "old.py", OLD_PROGRAM), cwd=tmp_path).result == 3


@pytest.mark.slow
def test_a_program_without_metrics_does_not_load_them(tmp_path):
    source = """
        import json, sys
        from torch.utils.data import DataLoader
        from fabric_compat import Lite

        list(Lite("cpu", release="2").setup_dataloaders(DataLoader(range(3))))
        print("RESULT", json.dumps(sorted(name for name in sys.modules if name.startswith("fabric_compat.metrics."))))
    """
    loaded = execute([sys.executable, write(tmp_path / "plain.py", source)], tmp_path).result
    assert loaded == []


@pytest.mark.xla
def test_two_xla_cores(tmp_path):
    cores = run(PROGRAMS / "xla_metrics.py", cwd=tmp_path, env={"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}).result
    assert [core[:4] for core in cores] == [[28, "xla", [*range(1, 8)], [*range(1, 8)]]] * 2
    assert all("`all_gather` needs equal shapes" in core[4] for core in cores)
