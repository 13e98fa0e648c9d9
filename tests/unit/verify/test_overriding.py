"""The options of `run`, applied to the flags of a migrated program."""

import pytest

from fabric_compat.config.releases import RELEASES
from fabric_compat.config.settings import Overrides
from fabric_compat.verify.overriding import override_flags

GPUS = {"accelerator": "cuda", "devices": [0, 1], "precision": "16-mixed"}


@pytest.mark.parametrize(
    ("overrides", "is_trainer", "changed"),
    [
        ({"accelerator": "cpu"}, False, {"accelerator": "cpu", "devices": 2, "precision": "32-true"}),
        ({"precision": "bf16"}, False, {"precision": "bf16-mixed"}),
        ({"devices": 3}, False, {"devices": 3, "strategy": "ddp_spawn"}),
        ({"devices": "2,3"}, False, {"devices": [2, 3], "strategy": "ddp_spawn"}),
        ({"strategy": "ddp"}, True, {"strategy": "ddp_find_unused_parameters_true"}),
    ],
)
def test_flags_change_as_under_run(overrides, is_trainer, changed):
    assert override_flags(GPUS, Overrides(**overrides), RELEASES["1.8"], is_trainer=is_trainer) == GPUS | changed
