"""A private name that a library has dropped breaks only the feature that needs it."""

import sys

import pytest

from support import execute, write

pytestmark = pytest.mark.slow


def test_without_a_private_name_of_fsdp_only_fsdp_fails(tmp_path):
    source = """
        import json
        from importlib.metadata import version

        import lightning.fabric
        import torch
        from torch.distributed.fsdp import _common_utils

        del _common_utils._is_fsdp_flattened

        import fabric_compat.weights.live.loading
        from fabric_compat import Lite
        from fabric_compat.checkpoint import Checkpoint
        from fabric_compat.metrics import Metric

        Checkpoint("saved").save({"model": Lite("cpu", release="2").setup(torch.nn.Linear(1, 1))})
        try:
            Lite("cpu", "fsdp", 2, release="2")
        except ImportError as error:
            print("RESULT", json.dumps([str(error), version("torch")]))
    """
    message, version = execute([sys.executable, write(tmp_path / "train.py", source)], tmp_path).result
    assert f"FSDP needs a private name that torch {version} lacks" in message
    assert "_is_fsdp_flattened" in message
