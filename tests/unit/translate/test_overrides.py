"""The precision that a program written for GPUs gets under `--accelerator cpu`."""

import pytest

from fabric_compat.config.releases import RELEASES
from fabric_compat.config.settings import Overrides
from fabric_compat.translate import translate
from fabric_compat.translate.result import LegacyArguments
from fabric_compat.translate.steps import translate_arguments


@pytest.mark.parametrize(
    ("arguments", "override", "precision"),
    [
        ({"gpus": 2, "precision": 16}, None, None),
        ({"accelerator": "auto", "precision": "16"}, None, None),
        ({"accelerator": "cuda", "precision": "16-mixed"}, None, None),
        ({"gpus": 2, "precision": "bf16"}, None, "bf16-mixed"),
        ({"gpus": 2, "precision": 16}, "16", "bf16-mixed"),
        ({"tpu_cores": 8, "precision": 16}, None, "bf16-mixed"),
        # These ran in bfloat16 on the CPU before any override.
        ({"accelerator": "cpu", "precision": 16}, None, "bf16-mixed"),
        ({"precision": 16}, None, "bf16-mixed"),
    ],
)
def test_only_float16_from_a_gpu_becomes_32_bits(arguments, override, precision):
    moved = translate_arguments(
        LegacyArguments(**arguments), RELEASES["1.7"], Overrides(accelerator="cpu", precision=override)
    )
    assert moved.arguments.precision == precision
    assert ("FC320" in [note.code for note in moved.notes]) == (precision is None)
    assert [note for note in moved.notes if note.code != "FC320"] == list(translate(**arguments, release="1.7").notes)
