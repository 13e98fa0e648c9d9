"""The checks that need a CUDA card, against plain torch on the CPU."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fabric_compat import Lite
from support import PROGRAMS, run
from support.engine_loops import measure_all, plain, resume, small_loss_scale
from support.ranks import run_as_program
from support.training import X, network, train, with_optimizer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA card")]

ONE_CARD = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "NVIDIA_TF32_OVERRIDE": "0"}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run(PROGRAMS / "gpu_cases.py", cwd=tmp_path_factory.mktemp("gpu"), env=ONE_CARD).result


@pytest.mark.parametrize("form", ["gpus=1", "gpus=[0]", "gpus='0,'", "gpus=-1", "gpu", "dp"])
def test_one_card_trains_like_plain_torch(found, form):
    assert (found[form]["device"], found[form]["dtypes"]) == ("cuda:0", ["torch.float32"])
    assert found[form]["error"] < 1e-5


def test_no_accelerator_means_the_cpu_beside_a_card(found):
    assert found["no accelerator"]["device"] == "cpu"


@pytest.mark.parametrize("form", ["fork", "spawn", "ddp"])
def test_ranks_use_nccl(found, form):
    assert found[form]["backend"] == "nccl"
    assert found[form]["error"] < 1e-5


def test_the_constructor_makes_no_cuda_context(found):
    assert found["context before launch"] is False


def test_fp16_with_our_scaler(found):
    # The weights are not compared, because steps are skipped while the scale comes down from its start.
    assert found["fp16"]["dtypes"] == ["torch.float16"]
    assert 1 < found["fp16"]["scale"] <= 2**16


def test_fp16_with_the_programs_own_scaler(found):
    assert (found["own scaler"]["dtypes"], found["own scaler"]["scale"]) == (["torch.float16"], 64)
    assert 0 < found["own scaler"]["error"] < 1e-2


def test_bf16(found):
    assert (found["bf16"]["dtypes"], found["bf16"]["scale"]) == (["torch.bfloat16"], None)
    assert 0 < found["bf16"]["error"] < 2e-2


@pytest.mark.filterwarnings("ignore:.*prefetch:UserWarning")
@pytest.mark.parametrize(("workers", "pinned"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("step_is_slow", [False, True])
def test_prefetched_batches_are_whole_and_stay_so(workers, pinned, step_is_slow):
    """A fast step would read a batch before its copy has ended, and a slow one after a later copy has replaced it."""
    data = torch.arange(1.0, 17)[:, None].expand(16, 2**22)
    lite = Lite("cuda", devices=1, prefetch=True)
    found = []
    for batch in lite.setup_dataloaders(DataLoader(data, num_workers=workers, pin_memory=pinned)):
        if step_is_slow:
            torch.cuda._sleep(10**8)
        found.append(torch.stack(batch.aminmax()))
    assert torch.stack(found).tolist() == [[value, value] for value in range(1, 17)]


def test_prefetch_moves_no_random_draw():
    def seen(prefetch):
        torch.manual_seed(0)
        loader = DataLoader(X, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True)
        loader = Lite("cuda", devices=1, prefetch=prefetch).setup_dataloaders(loader)
        return [next(iter(loader)), *(torch.dropout(batch, 0.5, True) for batch in loader), torch.rand(1)]

    assert_close(seen(True), seen(False), rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "limit"), [("32-true", 1e-3), ("bf16-mixed", 2e-2)])
def test_a_compiled_model_trains_like_plain_torch(precision, limit):
    lite = Lite("cuda", devices=1, precision=precision, release="2", compile=True)
    model, optimizer = lite.setup(*with_optimizer(kind=torch.optim.SGD))
    for _ in range(3):
        optimizer.zero_grad()
        lite.backward(model(X.cuda()).square().mean())
        optimizer.step()
    assert list(model.state_dict()) == list(network().state_dict())
    expected = train(*with_optimizer(kind=torch.optim.SGD))
    assert_close(list(model.parameters()), expected, rtol=0, atol=limit, check_device=False)


@pytest.mark.deepspeed
def test_deepspeed_in_fp32_and_fp16(tmp_path):
    limits = {(plain,): 1e-5, (resume,): 1e-12, (small_loss_scale, "16"): 1e-2}
    cases = {(f"zero{stage}", *case): limit for stage in (1, 2, 3) for case, limit in limits.items()}
    environment = {**ONE_CARD, "ENGINE_ACCELERATOR": "gpu"}
    result = run_as_program(measure_all, 1, *cases, cwd=tmp_path, env=environment).result
    assert result == [pytest.approx(0, abs=limit) for limit in cases.values()]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
def test_two_cards(tmp_path):
    cases = [(engine, plain) for engine in ("ddp", "ddp_sharded", "fsdp")]
    environment = {**ONE_CARD, "CUDA_VISIBLE_DEVICES": "0,1", "ENGINE_ACCELERATOR": "gpu"}
    result = run_as_program(measure_all, 2, *cases, cwd=tmp_path, env=environment).result
    assert result == pytest.approx([0] * len(cases), abs=1e-5)
