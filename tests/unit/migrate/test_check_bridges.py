"""`check` and `migrate` report what `run` would bridge."""

import json
import math
import sys
from importlib.util import find_spec

import pytest

from fabric_compat.bridges.table import STANDARD_LIBRARY, list_bridges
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


def test_what_has_no_exact_replacement_gets_a_todo(script):
    script.write_text(HEADER + "torchmetrics.Accuracy()\n")
    assert command("migrate", "--write", script).exit_code == 1
    assert "# TODO(FC631)" in script.read_text()


def migrate_and_run(script, source):
    """Return the variables of the migrated code, which runs without any bridge."""
    script.write_text(f"import pytorch_lightning\n{source}\n")
    result = command("migrate", "--write", "--lightning", "1.6", script)
    assert result.exit_code == 0, result.output
    assert "fabric_compat" not in script.read_text()
    exec(script.read_text(), scope := {"__name__": "migrated"})
    return scope


def is_installed(bridge):
    return bridge.library is STANDARD_LIBRARY or find_spec(bridge.module.partition(".")[0]) is not None


NAMES = [row for row in list_bridges() if row.library and row.kind == "name" and row.checked]


def test_only_metrics_with_changed_results_have_no_rewrite():
    rows = [row for row in list_bridges() if row.library and row.kind in ("name", "module") and row.checked]
    assert {row.module.partition(".")[0] for row in rows if row.rewrite is None} == {"torchmetrics"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["numpy", "torch", "stdlib", "pillow", "matplotlib", "torchvision", "transformers"])
def test_every_removed_name_is_rewritten_to_what_its_bridge_gives(script, library):
    rows = [row for row in NAMES if row.library.folder == library and "." not in row.attribute]
    if not all(map(is_installed, rows)):
        pytest.skip(f"{library} is not installed")
    imports = [f"from {row.module} import {row.attribute} as a{at}\nimport {row.module}" for at, row in enumerate(rows)]
    scope = migrate_and_run(script, "\n".join([*imports, *(f"b{at} = {row.path}" for at, row in enumerate(rows))]))

    def describe(value):
        is_plain = isinstance(value, (dict, float, int))
        return repr(value) if is_plain else getattr(value, "__name__", type(value).__name__)

    for at, row in enumerate(rows):
        assert describe(scope[f"a{at}"]) == describe(scope[f"b{at}"]) == describe(row.function()), row.path


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import numpy as np\nx = np.NINF ** 2, np.zeros(1, np.int).dtype.name", (math.inf, "int64")),
        ("import numpy as np\nint = 3\nx = np.int('4') + int", 7),
        ("import numpy\nx = numpy.fromstring(b'ab', 'uint8', sep='').tolist()", [97, 98]),
        ("from torch._six import inf, string_classes\nx = inf, string_classes", (math.inf, (str, bytes))),
        ("import torch._six\nx = torch._six.container_abcs.Sized.__name__, torch.ones(1).item()", ("Sized", 1)),
        ("import pipes\nx = pipes.quote('a b')", "'a b'"),
        ("import yaml\nx = yaml.load('a: 1')", {"a": 1}),
        ("import threading\nx = threading.current_thread().isAlive()", True),
        ("import torch\nx = torch.stft(torch.ones(8), 4, window=torch.ones(4)).shape[-1]", 2),
        ("import torch\nx = torch.symeig(torch.eye(2)).eigenvalues.tolist()", [1, 1]),
        ("from torch.utils.data import DataLoader\nx = len(DataLoader([1], prefetch_factor=2))", 1),
        (
            "import torch\nsgd = torch.optim.SGD([torch.ones(1)], 1)\n"
            "x = torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5, -1, True).gamma",
            0.5,
        ),
    ],
)
def test_a_rewritten_use_gives_the_old_value(script, source, expected):
    assert migrate_and_run(script, source)["x"] == expected


def test_a_file_that_no_program_imports_is_read_for_bridges(script):
    script.write_text(HEADER)
    (data := script.with_name("data.py")).write_text("import numpy as np\nx = np.float\n")
    command("migrate", "--write", script.parent)
    assert data.read_text() == "import numpy as np\nx = float\n"


def test_migrating_to_lite_installs_the_bridges_before_the_library_is_imported(script):
    script.write_text(tidy(PROGRAM))
    assert command("migrate", "--write", "--to", "lite", script).exit_code == 0
    assert script.read_text().startswith('import fabric_compat\nfabric_compat.install(release="default")\nimport numpy')
    assert command("check", "--to", "lite", script).exit_code == 0
