"""transformers' own models on two ranks, from loading to `from_pretrained`, against one process."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import CommDebugMode

from fabric_compat.distribution import DeviceMesh, FullyShard, LayoutMap, ModelParallel
from fabric_compat.weights import load_hf_weights
from fabric_compat.weights.live.slices import SliceReader
from oracle import distance
from support.caller import Caller
from support.fine_tuning import make_optimizer, measure_round_trip, train, train_plainly, write_source
from tiny_architectures import ARCHITECTURES, get_auto_class, make_batch, save_tiny

pytestmark = pytest.mark.slow
QUICK = ("mixtral", "bert", "t5", "vit", "wav2vec2")


def fully_sharded(function, *args):
    return Caller("cpu", FullyShard(), 2).run(function, *args)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in ARCHITECTURES]
)
def test_an_architecture_is_fine_tuned_as_in_one_process(ranks, tmp_path, name):
    assert max(ranks(2).run(fully_sharded, measure_round_trip, name, tmp_path)) < 1e-6


def drops_layers(lite, folder):
    source = write_source(lite, "opt", folder, layerdrop=0.5, num_hidden_layers=4)
    model, plain = lite.setup_pretrained(get_auto_class("opt"), source), get_auto_class("opt").from_pretrained(source)
    assert sum(isinstance(module, FSDPModule) for module in model.modules()) == 5
    for step in range(6):
        for shard in range(2):
            torch.manual_seed(100 * step + shard)
            (plain.train()(**make_batch("opt", step, shard)).loss / 2).backward()
        torch.manual_seed(100 * step + lite.data_rank)
        lite.backward(model(**make_batch("opt", step, lite.data_rank)).loss)
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max((own.grad.full_tensor() - other.grad).abs().max().item() for own, other in pairs) / 6


def test_each_rank_may_drop_other_layers(ranks, tmp_path):
    assert max(ranks(2).run(fully_sharded, drops_layers, tmp_path)) < 1e-6


def count_values_read(lite, name, folder):
    source, sizes, stock = write_source(lite, name, folder), [], SliceReader._read

    def read(*arguments):
        sizes.append((tensor := stock(*arguments)).numel())
        return tensor

    with mock.patch.object(SliceReader, "_read", read):
        model = lite.setup_pretrained(get_auto_class(name), source)
    return sum(sizes) / sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_each_rank_reads_only_its_slices(ranks, tmp_path, name):
    assert ranks(2).run(fully_sharded, count_values_read, name, tmp_path) == [0.5, 0.5]


def gets_a_new_head(lite, folder):
    from transformers import AutoModelForSequenceClassification as Classifier

    source = write_source(lite, "bert", folder)
    torch.manual_seed(lite.global_rank)
    state = lite.setup_pretrained(Classifier, source, num_labels=30).state_dict()
    expected = Classifier.from_pretrained(source).state_dict()
    base = [key for key in state if key.startswith(("bert.embeddings", "bert.encoder"))]
    assert all(torch.equal(state[key], expected[key]) for key in base)
    return state["classifier.weight"].std().item(), state["classifier.bias"].abs().max().item()


def test_a_new_head_is_initialized_as_transformers_does(ranks, tmp_path):
    first, second = ranks(2).run(fully_sharded, gets_a_new_head, tmp_path)
    assert first == second == (pytest.approx(0.02, rel=0.15), 0)


def add_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))


def split_by_plan(name, source, shape, adapt=lambda model: model):
    import transformers

    with torch.device("meta"):
        empty = adapt(get_auto_class(name).from_config(transformers.AutoConfig.from_pretrained(source)))
    mesh = DeviceMesh(shape, ["data", "model"])
    return ModelParallel(layout_map=LayoutMap.from_tp_plan(empty, mesh, data_axis="data"))


def splits_experts(name, source, shape, implementation):
    def run(lite):
        options = {"experts_implementation": implementation}
        model, optimizer = lite.setup_pretrained(get_auto_class(name), source, optimizer=make_optimizer, **options)
        train(lite, name, model, optimizer)
        experts, arguments = model.model.layers[0].mlp.experts, (torch.ones(3, 16), torch.zeros(3, 2).long())
        if shape[0] == 1:
            with CommDebugMode() as seen:
                experts(*arguments, torch.ones(3, 2, requires_grad=True)).sum().backward()
            assert [str(operator) for operator in seen.get_comm_counts()] == ["c10d.allreduce_"]
        expected = train_plainly(name, get_auto_class(name).from_pretrained(source, **options), shape[0])
        return distance(model.state_dict(), expected.state_dict())

    return Caller("cpu", split_by_plan(name, source, shape)).run(run)


@pytest.mark.parametrize(
    ("name", "shape", "implementation"),
    [
        ("mixtral", (1, 2), "grouped_mm"),
        ("qwen3_moe", (1, 2), "eager"),
        pytest.param("mixtral", (2, 2), "eager", marks=pytest.mark.full),
        pytest.param("qwen2_moe", (2, 2), "grouped_mm", marks=pytest.mark.full),
        pytest.param("gpt_oss", (1, 2), "eager", marks=pytest.mark.full),
    ],
)
def test_each_rank_computes_its_own_experts(ranks, tmp_path, name, shape, implementation):
    errors = ranks(shape[0] * shape[1]).run(splits_experts, name, save_tiny(name, tmp_path), shape, implementation)
    assert max(errors) < 1e-6


def merges_in_place(source, shape, options):
    def run(lite):
        torch.manual_seed(0)
        model, optimizer = lite.setup_pretrained(auto_class, source, adapt=adapt, optimizer=make_optimizer)
        plain = adapt(auto_class.from_pretrained(source))
        with torch.no_grad():
            batch = make_batch("llama", 0, 0)
            assert (model(**batch).logits - plain(**batch).logits).abs().max() < 1e-5
        plain.load_state_dict(model.state_dict())
        train(lite, "llama", model, optimizer)
        merged, expected = model.merge_and_unload(), train_plainly("llama", plain, shape[0]).merge_and_unload()
        assert distance(expected.state_dict(), auto_class.from_pretrained(source).state_dict()) > 1e-5
        with torch.no_grad():
            gap = (merged(**batch).logits - expected(**batch).logits).abs().max().item()
        return max(gap, distance(merged.state_dict(), expected.state_dict()))

    auto_class, adapt = get_auto_class("llama"), partial(add_lora, **options)
    return Caller("cpu", split_by_plan("llama", source, shape, add_lora)).run(run)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_adapters_start_from_the_loaded_weights_and_merge_into_shards(ranks, tmp_path, shape, options):
    assert max(ranks(2).run(merges_in_place, save_tiny("llama", tmp_path), shape, options)) < 1e-6


def loads_below_adapters(lite, source, how):
    import transformers

    config, plain = transformers.AutoConfig.from_pretrained(source), get_auto_class("llama").from_pretrained(source)
    with torch.device("meta") if how == "meta" else lite.init_module(empty_init=True):
        model = get_auto_class("llama").from_config(config)
        model = model if how == "later" else add_lora(model)
    model = lite.setup(add_lora(model) if how == "later" else model)
    assert load_hf_weights(model, source) == ([], [])
    batch = make_batch("llama", 0, 0)
    return (model(**batch).logits - plain(**batch).logits).abs().max().item()


@pytest.mark.parametrize("how", ["init_module", "later", "meta"])
def test_a_model_with_adapters_from_the_meta_device_starts_as_its_base(ranks, tmp_path, how):
    assert max(ranks(2).run(fully_sharded, loads_below_adapters, save_tiny("llama", tmp_path), how)) < 1e-6


def compiles_layers(source):
    def run(lite):
        graphs, plain = [], get_auto_class("llama").from_pretrained(source, use_cache=False)
        net = copy.deepcopy(plain).train()
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        for layer in net.model.layers:
            layer.compile(**options)
        model, optimizer = lite.setup(net, make_optimizer(net))
        train(lite, "llama", model, optimizer)
        assert len(graphs) == 1
        return distance(model.state_dict(), train_plainly("llama", plain, 1).state_dict())

    return Caller("cpu", split_by_plan("llama", source, (1, 2))).run(run)


def test_the_layers_of_a_split_llama_compile_to_one_graph(ranks, tmp_path):
    assert max(ranks(2).run(compiles_layers, save_tiny("llama", tmp_path))) < 1e-6
