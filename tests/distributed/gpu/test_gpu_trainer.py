"""An old Trainer program on the cards, against plain torch on the CPU."""

import pytest

from support import PROGRAMS, run
from support.cards import ALL_CARDS, needs_deepspeed, two_cards

pytestmark = pytest.mark.gpu
# DeepSpeed's usual first scale overflows, and the steps that it skips would leave nothing to compare.
DEEPSPEED = "pl.plugins.DeepSpeedPlugin(stage=2, initial_scale_power=4)"


@pytest.mark.parametrize(
    ("release", "flags", "ranks", "dtype"),
    [
        ("1.4", "gpus=1, precision=16", 1, "torch.float16"),
        pytest.param("1.5", "gpus=2, accelerator='ddp'", 2, "torch.float32", marks=two_cards),
        pytest.param("1.5", f"gpus=1, precision=16, plugins={DEEPSPEED}", 1, "torch.float16", marks=needs_deepspeed),
        pytest.param("1.6", "gpus=2, precision=16", 2, "torch.float16", marks=[two_cards, pytest.mark.full]),
        pytest.param("1.8", "gpus=1, precision='bf16'", 1, "torch.bfloat16", marks=pytest.mark.full),
    ],
)
def test_old_flags_train_on_the_cards(release, flags, ranks, dtype, tmp_path):
    result = run("--lightning", release, PROGRAMS / "trainer_job.py", flags, cwd=tmp_path, env=ALL_CARDS).result
    assert (result["world_size"], result["ran_in"]) == (ranks, ["cuda", dtype])
    assert result["losses"] == pytest.approx(result["expected"], rel=1e-5 if dtype == "torch.float32" else 2e-2)


def test_no_accelerator_means_the_cpu(tmp_path):
    result = run("--lightning", "1.9", PROGRAMS / "trainer_job.py", "", cwd=tmp_path, env=ALL_CARDS).result
    assert (result["world_size"], result["ran_in"]) == (1, ["cpu", "torch.float32"])
