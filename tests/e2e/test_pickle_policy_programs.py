"""The option `--trust-checkpoints` of `run`."""

import pytest

from support import run, write

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


def test_trust_checkpoints_reaches_load_and_torch_load(tmp_path):
    program = """
        import torch
        from pytorch_lightning.lite import LightningLite

        class Vocabulary:
            size = 3

        class Program(LightningLite):
            def run(self):
                self.save(Vocabulary(), "last.pt")
                print("RESULT", [self.load("last.pt").size, torch.load("last.pt").size])

        Program().run()
    """
    assert run("--trust-checkpoints", write(tmp_path / "program.py", program), cwd=tmp_path).result == [3, 3]
