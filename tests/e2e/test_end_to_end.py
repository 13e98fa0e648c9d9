"""`examples/finetune.py`, killed and resumed, against transformers and peft in one plain process."""

import itertools
import re
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from support import ROOT, Job, execute

EXAMPLE, TEXT, SOURCE = ROOT / "examples" / "finetune.py", ROOT / "LICENSE", "HuggingFaceTB/SmolLM2-135M-Instruct"
# The text is cut so that an epoch has 3 steps, and the resumed run goes into the second.
STEPS, CHARACTERS = 5, 9000

pytestmark = pytest.mark.slow


def train_plainly(text):
    """Return the weights before and after, and the perplexity. Only the adapter's first values come from Lite."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from fabric_compat import Lite

    def adapt(model):
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

    base = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    before, model = {name: tensor.clone() for name, tensor in base.state_dict().items()}, adapt(base)
    torch.manual_seed(0)
    start = Lite("cpu", release="2").setup_pretrained(AutoModelForCausalLM, SOURCE, adapt=adapt).state_dict()
    model.load_state_dict({name: value for name, value in start.items() if "lora_A" in name}, strict=False)
    windows = torch.tensor(AutoTokenizer.from_pretrained(SOURCE).encode(text)).unfold(0, 48, 48)
    training = windows[7:][: (len(windows) - 7) // 8 * 8]
    loader = DataLoader(training, 8, sampler=DistributedSampler(training, 1, 0))
    assert 2 < len(loader) < STEPS
    batches = (batch for epoch in range(STEPS) for batch in loader.sampler.set_epoch(epoch) or loader)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)
    for batch in itertools.islice(batches, STEPS):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    perplexity = model(windows[:7], labels=windows[:7]).loss.exp().item()
    return before, model.merge_and_unload().state_dict(), perplexity


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_killed_run_ends_as_one_uninterrupted_process(tmp_path, devices):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (path := tmp_path / "text.txt").write_text(text := TEXT.read_text()[:CHARACTERS])
    command = [sys.executable, EXAMPLE, path, tmp_path, "--devices", devices, "--steps", STEPS, "--save-every", 2]
    with Job(command, tmp_path) as job:  # Leaving the block kills every rank.
        job.wait_for(lambda: "step 2:" in job.stdout, timeout=280)
        first = float(re.search(r"step 0: held-out perplexity (\S+)", job.stdout)[1])
    resumed = execute(command, tmp_path)
    assert resumed.code == 0, resumed.stderr
    assert re.match("step [24]:", resumed.stdout)

    before, expected, perplexity = train_plainly(text)
    last = float(re.search(rf"step {STEPS}: held-out perplexity (\S+)", resumed.stdout)[1])
    assert first > last == pytest.approx(perplexity, rel=1e-3)
    actual = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    assert max((expected[name] - before[name]).abs().max() for name in before) > 5e-4
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tuned")) == 49152


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 90
