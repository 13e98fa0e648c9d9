"""`compile` on one process."""

import copy
import os
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabric_compat import Lite
from fabric_compat.config.settings import SWITCHES_VARIABLE
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from support import compiling
from support.training import X, network, on_cpu

graphs = compiling.graphs

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, batch, scale=1):
        return {"y": [self.layers(batch["x"][0]) * scale], "name": batch["name"]}

    def training_step(self, x):
        return self({"x": [x], "name": "a"})["y"][0].sum()


@pytest.mark.parametrize("release", ["default", "2"])
@pytest.mark.parametrize("precision", [32, 64, "bf16"])
def test_casts_of_nested_values_break_no_graph(graphs, release, precision):
    plain, compiled = (on_cpu(release, precision=precision, compile=on).setup(Nested()) for on in (False, True))
    given = {"x": [X], "name": "a"}
    assert_close(compiled(given, scale=2)["y"], plain(given, scale=2)["y"], rtol=0, atol=0)
    assert len(graphs) == 1


@pytest.mark.parametrize(("release", "precision"), [("1.6", 32), ("default", 64), ("default", "bf16"), ("2", 32)])
def test_a_program_can_compile_the_wrapper_itself_in_one_graph(graphs, release, precision):
    model, given = on_cpu(release, precision=precision).setup(Nested()), {"x": [X], "name": "a"}
    assert_close(torch.compile(model)(given)["y"], model(given)["y"], rtol=0, atol=0)
    assert len(graphs) == 1


@pytest.mark.parametrize("by_switch", [True, False])
def test_release_2_still_refuses_a_plain_backward(graphs, by_switch):
    lite = on_cpu("2", precision="bf16-mixed", compile=by_switch)
    model = lite.setup(network())
    model = model if by_switch else torch.compile(model, fullgraph=False)
    lite.backward(model(X).sum())
    with pytest.raises(RuntimeError, match="backward"):
        model(X).sum().backward()
    assert graphs


@pytest.mark.parametrize("release", ["default", "2"])
def test_a_marked_method_is_compiled(graphs, release):
    model = on_cpu(release, compile=True).setup(Nested())
    model.mark_forward_method("training_step")
    for _ in range(2):
        assert_close(model.training_step(X), network()(X).sum())
    assert len(graphs) == 1
    assert_close(model({"x": [X], "name": "a"})["y"], [network()(X)])


def test_a_copy_runs_its_own_weights(graphs):
    model = on_cpu(compile=True).setup(network())
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model.module[0].weight)
    assert_close([twin(X) for twin in twins], [network()(X)] * 2)
    assert not graphs


@pytest.mark.parametrize("release", ["default", "2"])
def test_a_model_that_is_compiled_already_keeps_its_own_options(graphs, release):
    own = []
    model = torch.compile(network(), backend=(lambda graph, inputs: own.append(graph) or graph))
    on_cpu(release, compile=True).setup(model)(X)
    assert (len(own), graphs) == (1, [])


def test_a_subclass_may_own_both_names(graphs):
    class Owner(Lite):
        prefetch = 4

        def compile(self):
            return "mine"

    owner = Owner("cpu", compile=True)
    owner.setup(network())(X)
    assert (owner.compile(), owner.prefetch, len(graphs)) == ("mine", 4, 1)


def on_a_mesh():
    return ModelParallel(layout_map=LayoutMap(DeviceMesh((1, 2), ("batch", "model"), ["cpu:0", "cpu:1"])))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (lambda: "fsdp", "not with FSDPStrategy"),
        (on_a_mesh, r"not with MeshStrategy.*`model.compile\(\)`"),
    ],
)
def test_other_engines_are_refused_at_once(strategy, message):
    with pytest.raises(ValueError, match=message):
        on_cpu(strategy=strategy(), devices=2, compile=True)


@pytest.mark.parametrize("switch", [{"compile": "max-autotune"}, {"prefetch": 2}])
def test_a_switch_takes_no_other_value(switch):
    with pytest.raises(TypeError, match=rf"{next(iter(switch))}=.*True or False"):
        on_cpu(**switch)


def test_a_variable_that_we_did_not_write():
    os.environ[SWITCHES_VARIABLE] = "fast"
    with pytest.raises(ValueError, match=f"{SWITCHES_VARIABLE}='fast'.*Unset it"):
        on_cpu()
