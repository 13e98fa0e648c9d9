"""Train, save, restore into new objects and step again. Most faults of placement show only in that step."""

import uuid

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from fabric_compat.checkpoint import Checkpoint, load_state_dict
from fabric_compat.strategies.deepspeed.state import get_loss_scale as get_engines_loss_scale
from support import PROGRAMS, execute, free_port
from support.cards import ALL_CARDS, ONE_CARD, two_cards
from support.gpu_strategies import list_strategies, run_on_cards
from support.processes import TORCHRUN
from support.ranks import Ranks

pytestmark = pytest.mark.gpu

HALFWAY, STEPS = 8, 11
# In fp16 this overflows until the loss scale has been halved a few times.
LOSS_FACTOR = 40


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 4)])
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4, average="macro")

    def forward(self, inputs, labels):
        scores = self.layers[1](nn.functional.dropout(self.layers[0](inputs).tanh(), 0.2))
        self.accuracy.update(scores.detach().float(), labels)
        return scores


def average_weights(average, model):
    """Update the average from the full weights, which every strategy gives."""
    current = Classifier().to(average.n_averaged.device)
    current.load_state_dict(model.state_dict())
    average.update_parameters(current)


def get_loss_scale(lite):
    engine = getattr(lite.strategy, "_deepspeed_engine", None)
    scaler = getattr(lite.strategy.precision, "scaler", None)
    return scaler.get_scale() if scaler else engine and get_engines_loss_scale(engine)


def train(lite, folder, until, seed, is_fused):
    torch.manual_seed(seed)
    net, average = Classifier(), AveragedModel(Classifier()).to(lite.device)
    metric = net.accuracy
    model, optimizer = lite.setup(net, torch.optim.AdamW(net.parameters(), 1e-2, eps=1e-3, fused=is_fused))
    checkpoint = Checkpoint(folder)
    state = {"model": model, "optimizer": optimizer, "average": average, "losses": [], "step": 0}
    state = checkpoint.restore_or_initialize(state)
    shard = getattr(getattr(lite.strategy, "data_axis", None), "index", lite.global_rank)
    while state["step"] < until:
        generator = torch.Generator().manual_seed(2 * state["step"] + shard)
        on_cpu = {"generator": generator, "device": "cpu"}
        inputs, labels = lite.to_device((torch.randn(8, 6, **on_cpu), torch.randint(4, (8,), **on_cpu)))
        optimizer.zero_grad()
        lite.backward(loss := LOSS_FACTOR * nn.functional.cross_entropy(model(inputs, labels), labels))
        optimizer.step()
        average_weights(average, model)
        state["losses"].append(loss.detach())
        state["step"] += 1
    checkpoint.save(state, blocking=False)
    checkpoint.wait()
    tensors = {"model": model.state_dict(), "average": average.state_dict(), "counts": metric.metric_state}
    return {**tensors, "losses": torch.stack(state["losses"])}, get_loss_scale(lite)


def resume(strategy, precision, is_fused, folder):
    straight, _ = run_on_cards(strategy, precision, train, f"{folder}-straight", STEPS, 0, is_fused)
    halfway, scale = run_on_cards(strategy, precision, train, folder, HALFWAY, 0, is_fused)
    resumed, _ = run_on_cards(strategy, precision, train, folder, STEPS, 1, is_fused)
    assert_close(resumed, straight, rtol=0, atol=0)
    assert not torch.equal(halfway["model"]["layers.0.weight"], straight["model"]["layers.0.weight"])
    return scale


@pytest.mark.parametrize("strategy", list_strategies())
@pytest.mark.parametrize(
    ("precision", "is_fused"),
    [
        ("32-true", True),
        ("16-mixed", False),
        pytest.param("32-true", False, marks=pytest.mark.full),
        pytest.param("16-mixed", True, marks=pytest.mark.full),
        pytest.param("bf16-mixed", True, marks=pytest.mark.full),
    ],
)
def test_a_resumed_run_ends_as_an_uninterrupted_one(cards, strategy, precision, is_fused):
    scales = cards.run(resume, strategy, precision, is_fused, uuid.uuid4().hex)
    if precision == "16-mixed":
        assert 1 < scales[0] < 2**16, "the loss scale has to move before the save"


@pytest.mark.full
def test_fsdp_with_offload_resumes_on_one_card():
    """With a single rank, FSDP does not shard, and loads in another way."""
    ranks = Ranks(1, ONE_CARD)
    ranks.run(resume, "fsdp_offload", "32-true", False, "run")
    ranks.stop()


class Shadow:
    def __init__(self, device):
        self.values = torch.zeros(3, device=device)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def restore_loose_tensors():
    ones = torch.ones(3, device="cuda")
    state = {"shadow": Shadow("cuda"), "moved": Shadow("cpu"), "history": [ones, ones.cpu()], "centre": ones}
    Checkpoint("loose").save(state)
    template = {"shadow": Shadow("cpu"), "moved": Shadow("cuda"), "history": [], "centre": None}
    state = Checkpoint("loose").restore(template)
    found = [state["shadow"].values, state["moved"].values, *state["history"], state["centre"]]
    return [str(tensor.device) for tensor in (*found, load_state_dict("loose")["centre"])]


def test_tensors_come_back_on_the_ranks_own_card(cards):
    for rank, devices in enumerate(cards.run(restore_loose_tensors)):
        card = f"cuda:{rank}"
        assert devices == [card, card, card, "cpu", card, "cpu"]


def restore_tensor_learning_rate():
    def make():
        weight = nn.Parameter(torch.ones(2, device="cuda"))
        return {"optimizer": torch.optim.Adam([weight], torch.tensor(0.1, device="cuda"), fused=True)}

    Checkpoint("rate").save(make())
    return Checkpoint("rate").restore(make())["optimizer"].param_groups[0]["lr"].device.index == dist.get_rank()


def test_a_learning_rate_on_the_card_stays_there(cards):
    assert all(cards.run(restore_tensor_learning_rate))


@two_cards
def test_a_program_that_never_calls_set_device(tmp_path):
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    results = execute([*launcher, PROGRAMS / "without_set_device.py"], tmp_path, env=ALL_CARDS).results
    assert results == [{"draws the same": True, "preempted": [False, True], "uses only its card": True}] * 2
