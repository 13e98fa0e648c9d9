"""What a bare `torch.load` admits under `run`, beyond plain data."""

import pytest

from support import run, write

PROGRAM = """
    import json, os, pickle

    import torch
    from pytorch_lightning.lite import LightningLite
    from torch.utils import data

    class Samples(data.Dataset):
        def __init__(self):
            self.rows = torch.arange(3.0)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    class MakesFolder(Samples):
        def __reduce__(self):
            return os.mkdir, ("made",)

    def gelu(x):
        return x * torch.sigmoid(1.702 * x)

    def reload(value, use=type, **options):
        torch.save(value, "cache.pt", pickle_protocol=4)
        try:
            return use(torch.load("cache.pt", **options)) == use(value)
        except pickle.UnpicklingError as error:
            return str(error)

    class Program(LightningLite):
        def run(self):
            rows = data.TensorDataset(torch.arange(2.0))
            print("RESULT", json.dumps({
                "dataset": reload(Samples(), list),
                "containers": reload(data.Subset(rows + Samples(), [0, 4]), list),
                "model": reload(self.setup(torch.nn.Linear(2, 1)), lambda model: model(torch.ones(2)).item()),
                "own activation": reload(gelu, id),
                "own function": reload(reload),
                "installed dataset": reload(data.ChainDataset([])),
                "function": reload(MakesFolder()),
                "function was called": os.path.exists("made"),
                "weights_only": reload(Samples(), weights_only=True),
            }))

    Program(accelerator="cpu").run()
"""


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare_load")
    return run(write(folder / "train.py", PROGRAM), cwd=folder).result


@pytest.mark.parametrize("case", ["dataset", "containers", "model", "own activation"])
def test_the_program_reads_its_own_cache(loaded, case):
    assert loaded[case] is True


@pytest.mark.parametrize(
    ("case", "name"), [("installed dataset", "ChainDataset"), ("function", "mkdir"), ("own function", "reload")]
)
def test_anything_else_is_refused_with_the_way_out(loaded, case, name):
    assert name in loaded[case]
    assert loaded[case].count("--trust-checkpoints") == 1
    assert "trusted=True" not in loaded[case]
    assert not loaded["function was called"]


def test_an_explicit_weights_only_still_holds(loaded):
    assert "Weights only load failed" in loaded["weights_only"]


@pytest.mark.full
def test_release_2_admits_no_dataset(tmp_path):
    result = run("--lightning", "2", write(tmp_path / "train.py", PROGRAM), cwd=tmp_path).result
    assert "--trust-checkpoints" in result["dataset"]
