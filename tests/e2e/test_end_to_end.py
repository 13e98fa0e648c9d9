"""`examples/finetune.py`, killed and resumed on a mesh, against transformers' own model in one plain process."""

import itertools
import re
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from support import ROOT, Job, execute

EXAMPLE, TEXT, SOURCE = ROOT / "examples" / "finetune.py", ROOT / "LICENSE", "HuggingFaceTB/SmolLM2-135M-Instruct"
# A pass has 8 steps, so that the resumed run goes into the second.
STEPS, LAYERS = 10, 2

pytestmark = pytest.mark.slow


def loss_of(model, windows):
    return cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())


@pytest.fixture(scope="module")
def uninterrupted():
    """The weights before and after, and the perplexity."""
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SOURCE, num_hidden_layers=LAYERS, dtype=torch.float32)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    windows = torch.tensor(Tokenizer.from_pretrained(SOURCE).encode(TEXT.read_text()).ids).unfold(0, 33, 33)
    training = windows[7:][: (len(windows) - 7) // 8 * 8]
    loader = DataLoader(training, 8, sampler=DistributedSampler(training, 1, 0))
    assert len(loader) < STEPS
    batches = (batch for epoch in range(STEPS) for batch in loader.sampler.set_epoch(epoch) or loader)
    model.lm_head.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)
    for batch in itertools.islice(batches, STEPS):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return before, model.state_dict(), loss_of(model, windows[:7]).exp().item()


@pytest.mark.parametrize("mesh", ["1x1", *(pytest.param(mesh, marks=pytest.mark.full) for mesh in ("2x2", "1x3"))])
def test_a_killed_run_ends_as_one_uninterrupted_process(tmp_path, uninterrupted, mesh):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = ["--mesh", *mesh.split("x"), "--layers", LAYERS, "--steps", STEPS]
    command = [sys.executable, EXAMPLE, TEXT, tmp_path, *options]
    with Job(command, tmp_path) as job:  # Leaving the block kills every rank.
        job.wait_for(lambda: "step 4:" in job.stdout, timeout=280)
    resumed = execute(command, tmp_path)
    assert resumed.code == 0, resumed.stderr
    assert re.search("starting at step [36]\n", resumed.stdout)

    before, expected, perplexity = uninterrupted
    assert float(re.search(r"perplexity: (\S+)", resumed.stdout)[1]) == pytest.approx(perplexity, rel=1e-4)
    actual = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    assert max((expected[name] - before[name]).abs().max() for name in before) > 5e-4
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tuned")) == 49152


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 150
