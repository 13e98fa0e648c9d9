"""`verify` on a real migration, on planted faults, and on programs that cannot be compared."""

import pytest

from support import COMMAND, Job, execute, write
from support.migrating import command, tidy

pytestmark = pytest.mark.slow

# It never seeds itself and never ends. A pass is four steps on two ranks, and eight on one.
OLD = tidy("""
    import itertools
    import sys

    import torch
    from pytorch_lightning.lite import LightningLite
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    class Trainer(LightningLite):
        def run(self, first_epoch):
            data = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
            sampler = DistributedSampler(data, self.world_size, self.global_rank, shuffle=True)
            loader = self.setup_dataloaders(DataLoader(data, batch_size=2, sampler=sampler))
            net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
            model, optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9))
            for epoch in itertools.count(first_epoch):
                sampler.set_epoch(epoch * int(sys.argv[1]))
                for x, y in loader:
                    optimizer.zero_grad()
                    self.backward((model(x) - y).square().mean())
                    optimizer.step()

    if __name__ == "__main__":
        Trainer(strategy="ddp_fork", devices=1).run(0)
""")


def verify(folder, *words):
    with Job([*COMMAND, "verify", "--lightning", "1.8", *words], folder) as job:
        return job.finish()


def pair(folder, old=OLD, fault=("", ""), names=("old.py", "new.py")):
    write(folder / names[0], old)
    command("migrate", "--write", "--lightning", "1.8", new := write(folder / names[1], old))
    assert fault[0] in new.read_text()
    new.write_text(new.read_text().replace(*fault))


def test_a_good_migration_of_two_checkouts_on_two_ranks(tmp_path):
    pair(tmp_path, OLD.replace('"ddp_fork", devices=1', '"ddp", devices=2'), names=("a/train.py", "b/train.py"))
    finished = verify(tmp_path, "--steps", "6", "a", "b", "--", "train.py", "1")
    assert finished.stdout == tidy("""
        step  rank  batches  losses  weights
        1-6   all   same     same    same
        The programs train alike: 6 step(s) on 2 rank(s).
    """)
    assert finished.code == 0


@pytest.mark.parametrize(
    ("fault", "stride", "step", "cause"),
    [
        pytest.param(("shuffle=True", "shuffle=False"), 1, 1, "sample order", id="sample order"),
        pytest.param(
            ("devices=2", 'devices=2, precision="bf16-mixed"'),
            1,
            1,
            "precision",
            marks=pytest.mark.full,
            id="precision",
        ),
        # Without the helper, Fabric overwrites the program's epochs 0, 3, 6 with its count of passes.
        pytest.param(
            ("= setup_loaders(self, ", "= self.setup_dataloaders("),
            3,
            5,
            "set_epoch: the sampler's epoch is 3 in the old program and 1",
            id="set_epoch",
        ),
        pytest.param(("momentum=0.9", "momentum=0.8"), 1, 2, "the update", marks=pytest.mark.full, id="update"),
        pytest.param(("Dropout()", "Dropout(0.1)"), 1, 1, "the forward pass", marks=pytest.mark.full, id="forward"),
        pytest.param(("devices=2", "devices=1"), 1, 1, "the devices", marks=pytest.mark.full, id="devices"),
    ],
)
def test_a_planted_fault_is_named_with_its_step(tmp_path, fault, stride, step, cause):
    pair(tmp_path, OLD.replace("devices=1", "devices=2"), fault)
    finished = verify(tmp_path, "old.py", "new.py", "--steps", "6", "--", stride)
    assert f"The first difference is at step {step}.\nLikely cause: {cause}" in finished.stdout, finished
    assert finished.code == 1


@pytest.mark.full
def test_a_program_that_differs_from_itself(tmp_path):
    pair(tmp_path, OLD.replace("lr=0.1", "lr=__import__('secrets').randbelow(10**6) / 10**7"))
    finished = verify(tmp_path, "old.py", "new.py", "--steps", "2", "--", 1)
    assert "The old program is not repeatable: two runs of it differ at step 1." in finished.stdout
    assert finished.code == 2


@pytest.mark.full
def test_a_tolerance_admits_a_small_difference(tmp_path):
    pair(tmp_path, fault=("lr=0.1", "lr=0.100001"))
    codes = [
        verify(tmp_path, "old.py", "new.py", "--steps", "3", *more, "--", 1).code
        for more in ([], ["--tolerance", "1e-3"])
    ]
    assert codes == [1, 0]


@pytest.mark.full
def test_the_new_program_gets_no_old_import_paths(tmp_path):
    write(tmp_path / "old.py", OLD)
    finished = verify(tmp_path, "old.py", "old.py", "--steps", "1", "--", 1)
    assert "The new program failed after 0 step(s): it exited with code 1" in finished.stdout
    assert "No module named 'pytorch_lightning.lite'" in finished.stdout
    assert finished.code == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise SystemExit('no data')", "The old program exited with code 1. The end of its output:"),
        ("pass", "The old program made no optimizer step, so there is nothing to compare."),
        ("import time; time.sleep(600)", "The old program made no optimizer step for 5 s (--timeout)"),
    ],
)
def test_an_old_program_that_does_not_train(tmp_path, source, message):
    write(tmp_path / "old.py", source)
    finished = verify(tmp_path, "--timeout", "5", "old.py", "old.py")
    assert message in finished.stderr
    assert finished.code == 2


def test_checkouts_need_a_script(tmp_path):
    assert "`verify OLD NEW -- train.py`" in execute([*COMMAND, "verify", ".", "."], tmp_path).stderr


@pytest.mark.full
@pytest.mark.parametrize("release", ["1.5", "1.6", "1.7", "1.8"])
def test_the_old_order_of_samples_is_kept(tmp_path, release):
    old = "".join(line for line in OLD.splitlines(True) if "sampler.set_epoch" not in line and "sampler = " not in line)
    old = old.replace("sampler=sampler", "shuffle=True").replace(
        '"ddp_fork", devices=1', '"ddp", accelerator="cpu", devices=2'
    )
    command("migrate", "--write", "--lightning", release, new := write(tmp_path / "new.py", old))
    finished = verify(tmp_path, "--lightning", release, write(tmp_path / "old.py", old), new, "--steps", "10")
    assert finished.code == 0, finished


FOR_A_GPU = tidy("""
    import pytorch_lightning as pl
    import torch

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic = torch.nn.Linear(2, 2).cuda(), torch.nn.Linear(2, 1)

        def training_step(self, batch, batch_idx, optimizer_idx):
            noise = torch.nn.functional.dropout(torch.ones(2, 2, device="cuda").t())
            return self.critic(self.maker(batch + noise)).mean() * (1 - 2 * optimizer_idx)

        def configure_optimizers(self):
            return torch.optim.Adam(self.maker.parameters()), torch.optim.SGD(self.critic.parameters(), lr=0.25)

    loader = torch.utils.data.DataLoader(torch.randn(6, 2), batch_size=2, shuffle=True)
    pl.Trainer(gpus=1, precision=16, gradient_clip_val=0.1, logger=False).fit(Model(), loader)
""")


def test_a_trainer_for_a_gpu_is_verified_on_the_cpu(tmp_path):
    pair(tmp_path, FOR_A_GPU)
    finished = verify(tmp_path, "--accelerator", "cpu", "--steps", "8", "old.py", "new.py")
    assert "The programs train alike: 8 step(s)" in finished.stdout, finished
    assert "was given the old random draws" in finished.stdout


def test_a_difference_names_its_tensor_and_the_findings(tmp_path):
    pair(tmp_path, FOR_A_GPU, ("lr=0.25", "lr=0.5"))
    finished = verify(tmp_path, "--accelerator", "cpu", "--steps", "2", "old.py", "new.py")
    assert "The first tensor that differs is `critic.weight` after the step on rank 0." in finished.stdout, finished
    assert "old.py:9:9 FC567" in finished.stdout
