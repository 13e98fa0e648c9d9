"""Under `ddp`, each rank runs the whole of a Hydra sweep."""

import pytest

from support import run, write

pytestmark = pytest.mark.slow

SWEEP = """
    import hydra
    import torch
    from pytorch_lightning.lite import LightningLite

    class Program(LightningLite):
        def run(self, config):
            if [self.global_rank, config.rate] == config.get("fault"):
                raise ValueError("this rate diverges")
            self.save({"rate": config.rate}, "best.pt")
            self.barrier()
            rates = self.all_gather(torch.tensor(self.load("best.pt")["rate"])).tolist()
            self.print("RESULT", rates)

    @hydra.main(config_path=None, version_base="1.1")
    def main(config):
        Program("cpu", "ddp", 2).run(config)

    main()
"""


@pytest.mark.parametrize("words", [["+rate=1,2", "-m"], pytest.param(["-m", "+rate=1,2"], marks=pytest.mark.full)])
def test_the_ranks_of_a_job_share_its_folder(tmp_path, words):
    assert run(write(tmp_path / "sweep.py", SWEEP), *words, cwd=tmp_path).results == [[1, 1], [2, 2]]
    assert len(list(tmp_path.glob("multirun/*/*"))) == 1


@pytest.mark.parametrize(
    "fault", [[1, 1], *(pytest.param(fault, marks=pytest.mark.full) for fault in ([0, 1], [0, 2], [1, 2]))]
)
def test_a_rank_that_raises_alone_ends_the_sweep(tmp_path, fault):
    """Hydra catches the error and starts the next job, whose collectives would meet those of the other rank's last."""
    words = ["-m", "+rate=1,2", f"+fault=[{fault[0]},{fault[1]}]"]
    finished = run(write(tmp_path / "sweep.py", SWEEP), *words, cwd=tmp_path, timeout=100)
    assert finished.code == 1
    assert f"because rank {fault[0]} raised ValueError: this rate diverges" in finished.stderr.splitlines()[-1]
    assert "RESULT [2" not in finished.stdout
