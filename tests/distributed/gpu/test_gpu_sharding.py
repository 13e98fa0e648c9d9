"""`FullyShard` on cards, where gathers are prefetched and collectives return before they have run."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

from branching_models import KINDS, measure_error
from support.cards import count_host_syncs, two_cards
from support.fine_tuning import measure_round_trip
from support.gpu_strategies import run_on_cards

pytestmark = pytest.mark.gpu


def fully_sharded(function, *args, precision="32-true"):
    return run_on_cards("mesh_every_weight", precision, function, *args)


@two_cards
@pytest.mark.parametrize("how", KINDS)
def test_cards_may_take_different_branches(cards, how):
    assert max(cards.run(fully_sharded, measure_error, how, 4)) < 1e-5


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("name", ["llama", "mixtral", "vit"])
def test_an_architecture_is_fine_tuned_as_in_one_process(cards, tmp_path, name):
    options = {"experts_implementation": "eager"}  # The others need kernels that the simulator lacks.
    assert max(cards.run(fully_sharded, measure_round_trip, name, tmp_path, options)) < 1e-5


def count_syncs_of_branches(lite):
    class Stack(nn.ModuleList):
        def forward(self, x, step):
            return self[2](self[(step + lite.global_rank) % 2](x))

    model, x = lite.setup(Stack(nn.Linear(4, 4) for _ in range(3))), torch.ones(2, 4, device=lite.device)
    with count_host_syncs() as syncs:
        for step in range(3):
            lite.backward(model(x, step).sum())
    return syncs[0]


def test_agreeing_on_a_branch_does_not_wait_for_the_card(cards):
    assert set(cards.run(fully_sharded, count_syncs_of_branches)) == {0}


def build_without_initializing(strategy):
    def build(lite):
        with lite.init_module(empty_init=True):
            net = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
            nn.init.trunc_normal_(net[0].weight, std=0.1)
            net[1].weight.data.zero_()
        state = lite.setup(net).state_dict()
        return state["0.weight"].std().item(), state["1.weight"].abs().max().item(), state["1.bias"].abs().max().item()

    return run_on_cards(strategy, "32-true", build)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "mesh_every_weight"])
def test_empty_init_keeps_the_constructors_initialization(cards, strategy):
    for found in cards.run(build_without_initializing, strategy):
        assert found == (pytest.approx(0.1, rel=0.1), 0, pytest.approx(1 / 8, rel=0.2))
