"""`compile` under each engine, and how `compile` and `prefetch` reach every rank of a program."""

import sys

import pytest
import torch
from torch.testing import assert_close

from fabric_compat.config.settings import SWITCHES_VARIABLE
from support import PROGRAMS, compiling, execute, run, write
from support.training import X, every_release, network, on_cpu, train, with_optimizer

graphs = compiling.graphs

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


@every_release
def test_it_trains_alike_in_one_graph_and_no_name_changes(graphs, release):
    def outcome(**switch):
        lite, inner = on_cpu(release, **switch), network()
        model, optimizer = lite.setup(*with_optimizer(inner))
        weights = train(model, optimizer, lite.backward)
        model.load_state_dict(model.state_dict())
        assert model.module is inner
        return weights, (list(model.state_dict()), list(dict(model.named_parameters())), repr(model))

    expected, names = outcome()
    assert not graphs
    weights, compiled_names = outcome(compile=True)
    assert (len(graphs), compiled_names) == (1, names)
    assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.xla
def test_xla_is_refused(tmp_path):
    program = "from fabric_compat import Lite; Lite(tpu_cores=1, compile=True)"
    finished = execute([sys.executable, "-c", program], tmp_path, env={"PJRT_DEVICE": "CPU"})
    assert "not with SingleDeviceXLAStrategy" in finished.stderr


def test_install_adds_to_the_switches_of_run(tmp_path):
    source = f"import os, fabric_compat; fabric_compat.install(prefetch=True); print(os.environ[{SWITCHES_VARIABLE!r}])"
    assert run("--compile", write(tmp_path / "a.py", source), cwd=tmp_path).stdout == "compile prefetch\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "strategy", "module", "key"),
    [
        ("1.6", "ddp", "DistributedDataParallel", "_module.module.first.weight"),
        pytest.param("1.8", "ddp_spawn", "Net", "first.weight", marks=pytest.mark.full),
        pytest.param("1.8", "ddp_sharded", "Net", "first.weight", marks=pytest.mark.full),
    ],
)
def test_the_switches_reach_every_rank(tmp_path, release, strategy, module, key):
    finished = run("--compile", "--prefetch", "--lightning", release, PROGRAMS / "switches.py", strategy, cwd=tmp_path)
    expected = {"graphs": [1, 1], "error": pytest.approx(0, abs=1e-6), "module": module, "key": key}
    assert finished.result == {**expected, "kept gradients local": True}
    assert finished.stderr.count("(`prefetch=True`) has no effect") == 1


@pytest.mark.full
def test_inductor_trains_like_plain_torch():
    torch.compiler.reset()
    lite = on_cpu(compile=True)
    model, optimizer = lite.setup(*with_optimizer(kind=torch.optim.SGD))
    assert "Compiled" in model(X).grad_fn.name()
    assert_close(train(model, optimizer, lite.backward), train(*with_optimizer(kind=torch.optim.SGD)))
