"""A model that is built on the meta device gets the values that its constructor would have given it."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fabric_compat import Lite
from fabric_compat.strategies.deferred.materializing import materialize_model
from fabric_compat.strategies.deferred.recording import record_construction

CPU = torch.device("cpu")
CHANGES = {
    "zeros": lambda weight: nn.init.zeros_(weight),
    "scaled": lambda weight: nn.init.normal_(weight, std=0.02),
    "truncated": lambda weight: nn.init.trunc_normal_(weight, std=0.5),
    "orthogonal": lambda weight: nn.init.orthogonal_(weight, gain=2),
    "identity": lambda weight: nn.init.eye_(weight),
    "row": lambda weight: weight.data[1].zero_(),
    "masked": lambda weight: weight.data.masked_fill_(torch.tensor([True, False, True]), 3),
    "rebound": lambda weight: setattr(weight, "data", weight.data.t() * 2 + torch.arange(3)),
    "normalized": lambda weight: weight.data.div_(weight.data.norm() + 1),
    "read": lambda weight: weight.data.add_(weight[0, 0].item() + sum(torch.linspace(0, 1, 3).tolist())),
    "drawn": lambda weight: weight.data.add_(torch.randn(3, 3)),
    "listed": lambda weight: weight.data.copy_(torch.tensor([[1.0], [2.0], [3.0]])),
    "numpy": lambda weight: weight.data.add_(float(weight.detach().numpy().sum())),
    "seeded": lambda weight: (torch.manual_seed(1), weight.data.add_(torch.rand(3))),
    "forked": lambda weight: draw_aside(weight),
    "indexed": lambda weight: weight.data.__setitem__(([0, 2], slice(1, None)), 0.25),
    "one value": lambda weight: weight.data.__setitem__((1, 1), 7),
    "permuted": lambda weight: weight.data.copy_(weight.data[[2, 0, 1]] + weight.new_tensor([1, 2, 3])),
    "selected": lambda weight: weight.data.mul_(len(weight.data[weight.data > 0])),
}


def draw_aside(weight):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        weight.data.add_(torch.randn(3))


def build_both(make):
    torch.manual_seed(0)
    expected = make()
    torch.manual_seed(0)
    with record_construction(CPU):
        model = make()
    assert all(weight.is_meta for weight in model.parameters())
    return model, expected


def assert_same_values(make):
    model, expected = build_both(make)
    materialize_model(model, CPU)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(list(CHANGES)), max_size=4))
def test_any_changes_to_a_weight_are_repeated(names):
    def make():
        layer = nn.Linear(3, 3, bias=False)
        for name in names:
            CHANGES[name](layer.weight)
        return layer

    assert_same_values(make)


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_to_a_weight_is_repeated(name):
    test_any_changes_to_a_weight_are_repeated.hypothesis.inner_test([name])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Embedding(5, 4, padding_idx=1), nn.BatchNorm1d(4), nn.GRU(4, 4), nn.Conv1d(4, 4, 3)),
        lambda: nn.ParameterList([torch.randn(3, generator=torch.Generator().manual_seed(5))]),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4, bias=False)),
    ],
)
def test_stock_layers_get_the_values_of_one_process(make):
    assert_same_values(make)


def test_copies_of_a_layer_stay_equal_and_tied_weights_stay_tied():
    with record_construction(CPU):
        model = nn.Sequential(first := nn.Linear(3, 3), copy.deepcopy(first), nn.Linear(3, 3))
        model[2].weight = first.weight
    later = copy.deepcopy(model)
    for each in (model, later):
        materialize_model(each, CPU)
    assert model[2].weight is first.weight
    assert torch.equal(model[1].weight, first.weight) and torch.equal(later[1].bias, first.bias)


def test_a_cast_after_the_block_keeps_the_values():
    model, expected = build_both(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)).apply(shift))
    materialize_model(model.bfloat16(), CPU)
    assert_close(model.state_dict(), expected.bfloat16().state_dict(), rtol=0, atol=0)


def shift(module):
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        tensor.data.add_(1)


@pytest.mark.parametrize("how", ["in place", "replaced", "copied before", "copied after"])
def test_a_change_after_the_block_is_refused_by_name(how):
    with record_construction(CPU):
        layer = nn.Linear(2, 2)
    layer = copy.deepcopy(layer) if how == "copied before" else layer
    if how == "replaced":
        layer.bias = nn.Parameter(torch.zeros_like(layer.bias))
    else:
        nn.init.zeros_(layer.bias)
    with pytest.raises(ValueError, match=r"Linear\.bias came from the meta device"):
        materialize_model(copy.deepcopy(layer) if how == "copied after" else layer, CPU)


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(2)), nn.Parameter(torch.zeros(2))
        self.bias.data = torch.tensor([3.0, 4.0])
        self.projection, self.tables = torch.eye(2), [torch.arange(2) / 4]

    def reset_parameters(self):
        for weight in self.parameters():
            nn.init.ones_(weight)


def test_empty_weights_assigned_values_and_plain_attributes_are_filled():
    with record_construction(CPU):
        layer = Late()
    materialize_model(layer, CPU)
    found = [tensor.tolist() for tensor in (layer.weight, layer.bias, layer.projection, *layer.tables)]
    assert found == [[1, 1], [3, 4], [[1, 0], [0, 1]], [0, 0.25]]


def test_layers_that_are_seeded_alike_are_equal():
    assert_same_values(lambda: nn.ModuleList((torch.manual_seed(1), nn.Linear(2, 2))[1] for _ in range(2)))


def test_a_recorded_model_can_be_pickled():
    with record_construction(CPU):
        layer = nn.Linear(2, 2)
    assert pickle.loads(pickle.dumps(layer)).weight.is_meta


def test_on_one_device_empty_init_leaves_no_garbage_and_draws_as_fabric_does():
    torch.manual_seed(0)
    with Lite("cpu", release="2").init_module(empty_init=True):
        first, second = nn.Linear(400, 50), nn.Linear(400, 50)
    after = torch.rand(1)
    torch.manual_seed(0)
    assert torch.equal(after, torch.rand(1))
    assert first.weight.std().item() == pytest.approx(400**-0.5 / 3**0.5, rel=0.05)
    assert not torch.equal(first.weight, second.weight)


def test_attention_that_was_built_on_the_meta_device_initializes_itself():
    with torch.device("meta"):
        layer = torch.nn.MultiheadAttention(4, 2)
    materialize_model(layer, CPU)
    assert all(weight.isfinite().all() for weight in layer.parameters())
    assert not layer.in_proj_bias.any()
