"""The parts of a fine-tuning job on two ranks under every strategy, against plain torch in one process."""

import copy
import warnings

import pytest
import torch
from lightning.fabric.strategies import FSDPStrategy
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset

from fabric_compat.distribution import DeviceMesh, FullyShard, LayoutMap, ModelParallel
from fabric_compat.weights import export_hf_safetensors
from oracle import Net, batch, distance
from support.caller import Caller
from support.errors import describe_error
from support.fine_tuning import make_optimizer, train, train_plainly, write_source
from support.gpu_strategies import make_zero_strategy
from tiny_architectures import get_auto_class

pytestmark = pytest.mark.slow


def split_over_model_axis():
    layouts = LayoutMap(DeviceMesh((1, 2), ["data", "model"]))
    layouts[r"(first|base_layer)\.weight"] = ("model", None)
    return ModelParallel(layout_map=layouts, allow_unused_rules=True)


def wraps_blocks(module, recurse, **_):
    return recurse or hasattr(module, "mlp") or getattr(module, "out_features", None) == 3


STRATEGIES = {
    "ddp": lambda: "ddp",
    "ddp_sharded": lambda: "ddp_sharded",
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy=wraps_blocks),
    "fully_shard": FullyShard,
    "model_axis": split_over_model_axis,
    "zero2": lambda: make_zero_strategy(2),
    "zero3": lambda: make_zero_strategy(3),
}
every_strategy = pytest.mark.parametrize(
    "strategy", [pytest.param(name, marks=[pytest.mark.deepspeed] * name.startswith("zero")) for name in STRATEGIES]
)


def under(strategy, function, *args):
    return Caller("cpu", STRATEGIES[strategy](), 2).run(function, *args)


def tunes_an_adapter(lite, folder):
    import peft

    def adapt(model):
        return peft.get_peft_model(
            model,
            peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], modules_to_save=["norm"]),
        )

    source, auto_class = write_source(lite, "llama", folder), get_auto_class("llama")
    torch.manual_seed(0)
    model, optimizer = lite.setup_pretrained(auto_class, source, adapt=adapt, optimizer=make_optimizer)
    start, error = {key: value.clone() for key, value in model.state_dict().items()}, 0
    assert not any(value.any() for key, value in start.items() if "lora_B" in key)
    train(lite, "llama", model, optimizer)
    state = model.state_dict()
    if lite.is_global_zero:
        model.save_pretrained(folder / "adapter", state_dict=state)
        tuned = export_hf_safetensors(source, folder / "tuned", adapter=folder / "adapter")
        plain = adapt(auto_class.from_pretrained(source))
        plain.load_state_dict({key: value for key, value in start.items() if "lora_" in key}, strict=False)
        expected = train_plainly("llama", plain, lite.data_world_size).merge_and_unload().state_dict()
        assert distance(auto_class.from_pretrained(source).state_dict(), expected) > 1e-4
        error = distance(auto_class.from_pretrained(tuned).state_dict(), expected)
    return lite.broadcast(error), describe_error(model.merge_and_unload)


@every_strategy
def test_lora_from_loading_to_a_merged_export(ranks, tmp_path, strategy):
    for error, merging in ranks(2).run(under, strategy, tunes_an_adapter, tmp_path):
        assert error < 1e-6
        assert ("as `adapter=`" if strategy in ("fsdp", "zero3") else "no error") in merging


def saves_itself(lite, folder):
    source, auto_class = write_source(lite, "llama", folder), get_auto_class("llama")
    model, _ = lite.setup_pretrained(auto_class, source, optimizer=make_optimizer)
    model.save_pretrained(folder / "saved")
    lite.barrier()
    return distance(*(auto_class.from_pretrained(path).state_dict() for path in (source, folder / "saved")))


@pytest.mark.parametrize("strategy", ["fsdp", "fully_shard"])
def test_save_pretrained_on_all_ranks_writes_whole_weights(ranks, tmp_path, strategy):
    assert ranks(2).run(under, strategy, saves_itself, tmp_path) == [0, 0]


def averages(lite, how):
    def step(model, optimizer, backward, number, *shard):
        optimizer.zero_grad()
        x, y = batch(number, *shard)
        backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()

    torch.manual_seed(0)
    net, x = Net(), batch(9)[0]
    plain = copy.deepcopy(net)
    average, expected = (AveragedModel(each, multi_avg_fn=get_ema_multi_avg_fn(0.7)) for each in (net, plain))
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    if how == "inner":
        average.module = lite.setup(average.module)
    elif how == "outer":
        average = lite.setup(average)
    errors = []
    for number in range(3):
        step(model, optimizer, lite.backward, number, lite.data_rank, lite.data_world_size)
        step(plain, torch.optim.SGD(plain.parameters(), 0.1), torch.Tensor.backward, number)
        average.update_parameters(model)
        expected.update_parameters(plain)
        with torch.no_grad():
            errors.append(average(x) - expected(x))
            kept = copy.deepcopy(model.state_dict())
            values = {key.removeprefix("module."): value for key, value in average.state_dict().items()}
            assert values.pop("n_averaged") == number + 1
            model.load_state_dict(values)
            errors.append(model(x) - expected(x))
            model.load_state_dict(kept)
            errors.append(model(x) - plain(x))
    return torch.stack(errors).abs().max().item()


@pytest.mark.parametrize("how", ["plain", "inner", "outer"])
@every_strategy
def test_a_moving_average_is_updated_and_swapped_in(ranks, strategy, how):
    assert max(ranks(2).run(under, strategy, averages, how)) < 1e-6


def weights_by_tokens(lite):
    """Two micro-batches for each data shard, with from one to four labels each."""

    def make_batch(number):
        x, _ = batch(number)
        return x[:4], torch.tensor([0, 1, 2, 0]).masked_fill(torch.arange(4) > number, -100)

    torch.manual_seed(0)
    plain = copy.deepcopy(net := Net())
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 1.0))
    own = [make_batch(2 * lite.data_rank + index) for index in range(2)]
    tokens = lite.all_reduce(sum((y != -100).sum() for _, y in own), group="data", reduce_op="sum")
    for x, y in own:
        lite.backward(cross_entropy(model(x), y, reduction="sum") * lite.data_world_size / tokens)
    optimizer.step()
    x, y = map(torch.cat, zip(*map(make_batch, range(2 * lite.data_world_size)), strict=True))
    cross_entropy(plain(x), y).backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    assert lite.all_gather(lite.data_rank, group="data").tolist() == list(range(lite.data_world_size))
    return distance(model.state_dict(), plain.state_dict())


@every_strategy
def test_a_loss_that_is_weighted_by_tokens(ranks, strategy):
    assert max(ranks(2).run(under, strategy, weights_by_tokens)) < 1e-6


class Stream(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, self.start + 4))


def reads_a_stream(lite, start, step, options):
    loader = lite.setup_dataloaders(DataLoader(Stream(start + step * lite.global_rank)), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = [int(sample) - start for _ in range(2) for sample in loader][
            : 2 if "split_iterable" in options else 4
        ]
    lite.barrier()
    return samples, sum("same first batch" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("strategy", "start", "step", "options", "samples", "warned"),
    [
        ("ddp", 100, 0, {}, [[0, 1, 2, 3]] * 2, 1),
        ("fully_shard", 200, 0, {}, [[0, 1, 2, 3]] * 2, 1),
        ("ddp", 300, 4, {}, [[0, 1, 2, 3], [4, 5, 6, 7]], 0),
        ("ddp", 400, 0, {"use_distributed_sampler": False}, [[0, 1, 2, 3]] * 2, 0),
        ("model_axis", 500, 0, {}, [[0, 1, 2, 3]] * 2, 0),
        ("ddp", 600, 0, {"split_iterable": True}, [[0, 2], [1, 3]], 0),
        ("fully_shard", 700, 0, {"split_iterable": True}, [[0, 2], [1, 3]], 0),
        ("model_axis", 800, 0, {"split_iterable": True}, [[0, 1]] * 2, 0),
    ],
)
def test_a_stream_is_split_on_request_and_repeats_get_a_warning(ranks, strategy, start, step, options, samples, warned):
    found = ranks(2).run(under, strategy, reads_a_stream, start, step, options)
    assert ([own for own, _ in found], sum(count for _, count in found)) == (samples, warned)


def builds_on_meta(lite):
    with lite.init_module(empty_init=True):
        net = Net()
        nn.init.zeros_(net.last.weight)
        nn.init.normal_(net.middle.weight, std=10)
    model, _ = lite.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    state = model.state_dict()
    assert torch.equal(state["again.weight"], state["middle.weight"])
    return state["last.weight"].abs().max().item(), state["middle.weight"].std().item()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fully_shard", "model_axis"])
def test_empty_init_keeps_the_constructors_initialization(ranks, strategy):
    assert ranks(2).run(under, strategy, builds_on_meta) == [(0, pytest.approx(10, rel=0.25))] * 2
