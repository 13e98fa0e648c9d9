"""The private names of Lightning and torch that we use. A release that moves one fails here, by name.

DeepSpeed's and torch-xla's are pinned by the tests that train through them.
"""

import ast
from datetime import timedelta

import pytest
import torch
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy

from fabric_compat.internals import private as _private
from fabric_compat.internals import torch as internals
from fabric_compat.translate.spec import STRATEGY_ATTRIBUTES
from support import ROOT

SOURCE = ROOT / "src" / "fabric_compat"


def private_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "lightning", "pytorch_lightning")):
            names = [f"{node.module}.{name.name}" for name in node.names]
            yield from (name for name in names if "._" in name)


def test_two_files_import_them_all():
    importers = [path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py") if any(private_imports(path))]
    assert sorted(importers) == ["internals/private.py", "internals/torch.py"]


def test_fabric_keeps_its_state_where_we_look():
    callback = object()
    fabric = _private.InnerFabric(accelerator="cpu", devices=2, strategy="ddp", callbacks=[callback])
    assert fabric.connector.strategy is fabric.strategy
    assert fabric.callbacks == [callback]
    fabric.count_model()
    assert fabric.models_set_up == 1
    with pytest.raises(RuntimeError, match="launch"):
        fabric.require_launched()
    fabric.mark_launched()
    fabric.require_launched()
    with pytest.raises(ValueError, match="at least one optimizer"):
        fabric.require_separate_optimizer_setup([])


@pytest.mark.parametrize(("name", "method"), [("auto", None), ("ddp", "popen"), ("ddp_fork", "fork")])
def test_the_start_method(name, method):
    assert _private.start_method(_private.InnerFabric(accelerator="cpu", devices=1, strategy=name).strategy) == method


def test_strategies_keep_their_arguments_where_we_look():
    strategy = DDPStrategy(timeout=timedelta(seconds=5))
    assert set(STRATEGY_ATTRIBUTES.values()) <= {*vars(strategy), *vars(SingleDeviceStrategy())}
    assert _private.get_collective_timeout(strategy) == timedelta(seconds=5)
    assert _private.set_default_backend(strategy, "mpi")
    assert strategy.process_group_backend == "mpi"


def test_collectives_are_counted(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        before = _private.count_collectives()
        torch.distributed.barrier()
        assert _private.count_collectives() == before + 1
    finally:
        torch.distributed.destroy_process_group()


def test_a_scaler_notes_what_it_has_unscaled():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    first, second = (torch.optim.SGD([weight]) for _ in range(2))
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(first)
    assert _private.hand_over_unscaled(scaler, first, second)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(second)


def test_the_weights_only_allow_list():
    with torch.serialization.safe_globals([timedelta]):
        assert internals.get_weights_only_globals().keys() >= {"torch.Size", "datetime.timedelta"}


def test_the_tensor_factories():
    assert {"zeros", "tensor", "randn"} <= set(internals.list_tensor_factories())


def test_a_hook_knows_that_it_is_in_a_backward_pass_and_can_wait_for_its_end():
    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: _private.after_backward(lambda: seen.append(weight.grad.item())))
    weight.register_hook(lambda _: seen.append(_private.is_in_backward()))
    (3 * weight).sum().backward()
    assert (seen, _private.is_in_backward()) == ([True, 3], False)
