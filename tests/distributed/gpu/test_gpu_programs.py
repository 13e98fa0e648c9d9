"""Old programs, the switches and the engines on cards, against plain torch on the CPU."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from fabric_compat import Lite
from support import PROGRAMS, run
from support.cards import IS_SIMULATED, ONE_CARD, needs_deepspeed
from support.engine_loops import clipping_by_hand, load_after_setup, measure, plain, resume, small_loss_scale
from support.gpu_strategies import list_strategies, run_on_cards
from support.training import X, network, train, with_optimizer

pytestmark = pytest.mark.gpu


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


def read_prefetched_batches(workers, pinned, step_is_slow):
    data, found = torch.arange(1.0, 17)[:, None].expand(16, 2**16 if IS_SIMULATED else 2**22), []
    lite = Lite("cuda", devices=[torch.cuda.current_device()], prefetch=True)
    for batch in lite.setup_dataloaders(DataLoader(data, num_workers=workers, pin_memory=pinned)):
        if step_is_slow:
            torch.cuda._sleep(10**8)
        found.append(torch.stack(batch.aminmax()))
    return torch.stack(found).tolist()


@pytest.mark.parametrize(("workers", "pinned"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("step_is_slow", [False, True])
def test_prefetched_batches_are_whole_and_stay_so(cards, workers, pinned, step_is_slow):
    """A fast step would read a batch before its copy has ended, and a slow one after a later copy has replaced it.

    Only a real card can show either, because the simulator has a single stream.
    """
    assert cards.run(read_prefetched_batches, workers, pinned, step_is_slow)[0] == [
        [value, value] for value in range(1, 17)
    ]


def draw_beside_loader(prefetch):
    torch.manual_seed(0)
    loader = DataLoader(X, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True)
    loader = Lite("cuda", devices=[torch.cuda.current_device()], prefetch=prefetch).setup_dataloaders(loader)
    seen = [next(iter(loader)), *(torch.dropout(batch, 0.5, True) for batch in loader), torch.rand(1)]
    return [tensor.tolist() for tensor in seen]


def test_prefetch_moves_no_random_draw(cards):
    assert cards.run(draw_beside_loader, True) == cards.run(draw_beside_loader, False)


def train_compiled(precision, limit):
    lite = Lite("cuda", devices=[torch.cuda.current_device()], precision=precision, release="2", compile=True)
    model, optimizer = lite.setup(*with_optimizer(kind=torch.optim.SGD))
    # Inductor needs a real card, so the simulator runs the traced graphs as they are.
    with torch.compiler.set_stance(force_backend="aot_eager" if IS_SIMULATED else None):
        for _ in range(3):
            optimizer.zero_grad()
            lite.backward(model(X.cuda()).square().mean())
            optimizer.step()
    assert list(model.state_dict()) == list(network().state_dict())
    expected = train(*with_optimizer(kind=torch.optim.SGD))
    assert_close(list(model.parameters()), expected, rtol=0, atol=limit, check_device=False)


@pytest.mark.parametrize(("precision", "limit"), [("32-true", 1e-3), ("bf16-mixed", 2e-2)])
def test_a_compiled_model_trains_like_plain_torch(cards, precision, limit):
    cards.run(train_compiled, precision, limit)


ZERO_CASES = [
    (plain, "32", 1e-5),
    (resume, "32", 1e-12),
    (load_after_setup, "32", 1e-5),
    (clipping_by_hand, "32", 1e-5),
    (small_loss_scale, "16", 1e-2),
]


@pytest.mark.parametrize("engine", [pytest.param(f"zero{stage}", marks=needs_deepspeed) for stage in (1, 2, 3)])
@pytest.mark.parametrize(("loop", "precision", "limit"), ZERO_CASES)
def test_deepspeed_trains_like_plain_torch(cards, engine, loop, precision, limit):
    assert max(cards.run(measure, engine, loop, precision)) <= limit


def take_step_of_sgd(lite):
    """Return the change of a bias whose gradient is 0.25. Adam would hide a wrong scale."""
    net = torch.nn.Linear(2, 1)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 1.0))
    before = model.state_dict()["bias"].item()
    lite.backward(model(torch.ones(2, device=lite.device)).sum() / 4)
    optimizer.step()
    return model.state_dict()["bias"].item() - before


@pytest.mark.parametrize("strategy", list_strategies(leaving_out=["mesh_fully", "mesh_tensor"]))
def test_a_step_in_fp16_has_its_true_size(cards, strategy):
    assert cards.run(run_on_cards, strategy, "16-mixed", take_step_of_sgd)[0] == pytest.approx(-0.25, abs=2e-3)


@pytest.mark.parametrize("engine", ["ddp", "ddp_sharded", "fsdp"])
@pytest.mark.parametrize("loop", [plain, clipping_by_hand])
def test_torchs_engines_train_like_plain_torch(cards, engine, loop):
    assert max(cards.run(measure, engine, loop)) <= 1e-5


def gather_metrics(lite):
    scores, labels = torch.arange(21.0).sin().view(7, 3), torch.arange(7) % 3
    metric, gathered = lite.setup_metrics(MulticlassAccuracy(3, average="micro")), []
    for batch_scores, batch_labels in lite.setup_dataloaders(DataLoader(TensorDataset(scores, labels), 2)):
        metric.update(batch_scores, batch_labels)
        gathered += lite.gather_for_metrics(batch_labels).tolist()
    assert gathered == labels.tolist()
    assert metric.compute().item() == pytest.approx((scores.argmax(1) == labels).float().mean().item())


def test_metrics_leave_out_the_padding_under_nccl(cards):
    cards.run(run_on_cards, "ddp", "32-true", gather_metrics)
