"""`check` and `migrate` report what `run` would bridge."""

import json
import sys

import pytest

from support.migrating import command, tidy

HEADER = """
import numpy as np
import torch
import torchmetrics
from pytorch_lightning.lite import LightningLite
from torch.optim import lr_scheduler
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    # `check` itself never imports torch, so what it reports does not depend on the installed version.
    monkeypatch.delitem(sys.modules, "torch.nn.init", raising=False)
    (tmp_path / ".git").mkdir()
    return tmp_path / "train.py"


def list_codes(script, source, *options):
    script.write_text(source)
    found = json.loads(command("check", script, "--select", "FC6", "--format", "json", *options).stdout)
    return [finding["code"] for finding in found]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("x = np.zeros(1, dtype=np.float)", "FC640"),
        ("from numpy import float as real\nreal(1)", "FC640"),
        ("from torch._six import inf", "FC610"),
        ("import torch._six", "FC610"),
        ("from torch import _six", "FC610"),
        ("torch._six.inf", "FC610"),
        ("lr_scheduler.ReduceLROnPlateau(optimizer, verbose=True)", "FC611"),
        ("lr_scheduler.StepLR(optimizer, 1, **options, verbose=loud)", "FC611"),
        ("class S(torch.utils.data.Sampler):\n    def __init__(self, data):\n        super().__init__(data)", "FC611"),
        ("torch.utils.data.Sampler.__init__(self, data)", "FC611"),
        ("torch.nn.init.trunc_normal_(weight)", "FC612"),
        ("torch.optim.Adam(weights, betas=(0, 0.9))", "FC611"),
        ("torchmetrics.Accuracy()", "FC631"),
        ("torchmetrics.functional.accuracy(preds, target)", "FC631"),
        ("figure.canvas.tostring_rgb()", "FC660"),
        ("import yaml\nyaml.load(file)", "FC671"),
        ("from transformers import AdamW", "FC680"),
        ("from collections import Mapping", "FC690"),
    ],
)
def test_an_old_use_is_reported_once(script, source, code):
    assert list_codes(script, HEADER + source) == [code]
    assert list_codes(script, HEADER + source, "--lightning", "2") == []


@pytest.mark.parametrize(
    "source",
    [
        "x = torch.float, np.float32, tensor.float()",
        "def convert(np):\n    return np.float",
        "try:\n    from torch._six import inf\nexcept ImportError:\n    from math import inf",
        "lr_scheduler.ReduceLROnPlateau(optimizer, **options)",
        "class S(torch.utils.data.Sampler):\n    def __init__(self, data):\n        super().__init__()",
        "torchmetrics.Accuracy(task='binary')",
        "torchmetrics.Accuracy('binary')",
        "torchmetrics.Accuracy(**options)",
        "class Canvas:\n    def tostring_rgb(self): ...\nCanvas().tostring_rgb()",
        "import yaml\nyaml.load(file, yaml.SafeLoader)",
        "import yaml\nyaml.load(file, **options)",
        "torch.utils.data.DataLoader(data, prefetch_factor=2, **options)",
        "try:\n    from collections import Mapping\nexcept Exception:\n    from collections.abc import Mapping",
        "x = np.float  # noqa: FC640",
    ],
)
def test_a_near_miss_is_left_alone(script, source):
    assert list_codes(script, HEADER + source) == []


def test_a_changed_result_is_no_finding_in_code_for_lightning_2(script):
    source = "import lightning, torch\ntorch.nn.init.trunc_normal_(weight)"
    assert list_codes(script, source) == []
    assert list_codes(script, source, "--lightning", "1.7") == ["FC612"]


PROGRAM = """
    import numpy as np
    from pytorch_lightning.lite import LightningLite

    class Program(LightningLite):
        def run(self):
            return np.float(1)
"""


def test_migrating_to_fabric_leaves_a_todo(script):
    script.write_text(tidy(PROGRAM))
    assert command("migrate", "--write", script).exit_code == 1
    assert "# TODO(FC640): `numpy.float` was removed from NumPy. Use `float`.\n" in script.read_text()


def test_migrating_to_lite_installs_the_bridges_before_the_library_is_imported(script):
    script.write_text(tidy(PROGRAM))
    assert command("migrate", "--write", "--to", "lite", script).exit_code == 0
    assert script.read_text().startswith('import fabric_compat\nfabric_compat.install(release="default")\nimport numpy')
    assert command("check", "--to", "lite", script).exit_code == 0
