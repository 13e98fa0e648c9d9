"""Planning, loading and exporting transformers' own classes, against `from_pretrained`."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fabric_compat import Lite
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.weights import convert_hf_safetensors_multiprocess, export_hf_safetensors, load_hf_weights
from tiny_architectures import get_auto_class, save_tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def hf():
    import transformers

    return transformers


def assert_same_weights(actual, expected):
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_neox", "vit", "gpt2", "t5", "opt", "bert", "swin"])
def test_a_stock_class_loads_and_exports_what_was_saved(hf, tmp_path, name):
    source, auto_class = save_tiny(name, tmp_path / "source"), get_auto_class(name)
    model = auto_class.from_config(hf.AutoConfig.from_pretrained(source))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert load_hf_weights(model, source) == ([], [])
        tuned = export_hf_safetensors(source, tmp_path / "tuned", weights=model.state_dict())
    assert_same_weights(model, auto_class.from_pretrained(source))
    assert_close(load_file(tuned / "model.safetensors"), load_file(source / "model.safetensors"), rtol=0, atol=0)
    assert (tuned / "config.json").read_text() == (source / "config.json").read_text()


@pytest.mark.parametrize(("name", "head"), [("mixtral", "lm_head.weight"), ("vit", "classifier.bias")])
def test_a_base_model_loads_from_a_checkpoint_with_a_head(hf, tmp_path, name, head):
    source = save_tiny(name, tmp_path)
    model = hf.AutoModel.from_config(hf.AutoConfig.from_pretrained(source))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        keys = load_hf_weights(model, source)
    assert head in keys.unexpected_keys
    expected = hf.AutoModel.from_pretrained(source).state_dict()
    assert all(torch.equal(value, expected[key]) for key, value in model.state_dict().items() if "pooler" not in key)


def test_a_new_head_is_reported_and_exported_with_its_labels(hf, tmp_path):
    source = save_tiny("bert", tmp_path / "source")
    model = hf.BertForTokenClassification(hf.AutoConfig.from_pretrained(source, num_labels=5))
    with pytest.warns(UserWarning, match="no values for classifier.weight, classifier.bias"):
        assert load_hf_weights(model, source).missing_keys == ["classifier.weight", "classifier.bias"]
    with pytest.warns(UserWarning, match="LABEL_0"):
        tuned = export_hf_safetensors(source, tmp_path / "tuned", weights=model.state_dict())
    assert json.loads((tuned / "config.json").read_text())["architectures"] == ["BertForTokenClassification"]
    assert_same_weights(hf.AutoModelForTokenClassification.from_pretrained(tuned), model)


@pytest.mark.parametrize("lost", ["lm_head.weight", "model.norm.weight", "experts.1.w1.weight", "experts.3.w2.weight"])
def test_a_weight_that_the_checkpoint_has_lost_is_an_error(hf, tmp_path, lost):
    source = save_tiny("mixtral", tmp_path)
    kept = {key: value for key, value in load_file(source / "model.safetensors").items() if not key.endswith(lost)}
    save_file({key: value.clone() for key, value in kept.items()}, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"Missing|checkpoint"):
        Lite("cpu").setup_pretrained(hf.AutoModelForCausalLM, source)


def test_an_export_that_lacks_a_weight_is_an_error(hf, tmp_path):
    state = hf.AutoModelForCausalLM.from_pretrained(source := save_tiny("mixtral", tmp_path / "source")).state_dict()
    del state["model.layers.1.mlp.experts.down_proj"]
    with pytest.raises(ValueError, match=r"lack model\.layers\.1\.mlp\.experts\.down_proj"):
        export_hf_safetensors(source, tmp_path / "tuned", weights=state)


def test_copies_that_training_has_parted_are_exported_apart(hf, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(source := save_tiny("gpt2", tmp_path / "source"))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    with pytest.warns(UserWarning, match="does not tie them"):
        tuned = export_hf_safetensors(source, tmp_path / "tuned", weights=model.state_dict())
    assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tuned), model)


def test_a_head_with_other_labels_is_replaced_on_request(hf, tmp_path):
    source, lite = save_tiny("vit", tmp_path), Lite("cpu")
    with pytest.raises(ValueError, match=r"classifier\.weight has the shape \[7, 16\]"):
        lite.setup_pretrained(hf.ViTForImageClassification, source, num_labels=7)
    with pytest.warns(UserWarning, match="classifier.weight"):
        model = lite.setup_pretrained(hf.ViTForImageClassification, source, num_labels=7, ignore_mismatched_sizes=True)
    assert model.training and model.classifier.weight.isfinite().all()


def test_a_resized_vocabulary_keeps_the_loaded_rows(hf, tmp_path):
    def resize(model):
        model.resize_token_embeddings(48)
        return model

    source = save_tiny("llama", tmp_path)
    rows = Lite("cpu").setup_pretrained(hf.AutoModelForCausalLM, source, adapt=resize).state_dict()["lm_head.weight"]
    assert torch.equal(rows[:40], hf.AutoModelForCausalLM.from_pretrained(source).lm_head.weight)
    assert rows.shape[0] == 48 and rows.isfinite().all()


@pytest.mark.parametrize(
    ("precision", "options", "dtype"),
    [
        ("bf16-mixed", {}, torch.float32),
        ("bf16-true", {}, torch.bfloat16),
        ("32-true", {"dtype": "auto"}, torch.float16),
    ],
)
def test_the_dtype_follows_the_precision(hf, tmp_path, precision, options, dtype):
    hf.AutoModelForCausalLM.from_pretrained(save_tiny("llama", tmp_path / "a")).half().save_pretrained(tmp_path / "b")
    model = Lite("cpu", precision=precision).setup_pretrained(hf.AutoModelForCausalLM, tmp_path / "b", **options)
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto"}, "got device_map"),
        ({"revision": "main"}, "got revision"),
        ({"adapt": lambda model: None}, "adapt has to return the model"),
        ({"adapt": lambda model: model.lm_head}, "adapt has to return the model"),
        ({"optimizer": torch.optim.SGD}, "Pass a function"),
    ],
)
def test_an_argument_that_would_be_lost_is_an_error(hf, tmp_path, options, message):
    with pytest.raises(TypeError, match=message):
        Lite("cpu").setup_pretrained(hf.AutoModelForCausalLM, save_tiny("llama", tmp_path), **options)


def test_an_adapter_with_a_new_classifier_is_merged(hf, tmp_path):
    import peft

    source = save_tiny("llama", tmp_path / "source")
    settings = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(hf.AutoModelForSequenceClassification.from_pretrained(source, num_labels=3), settings)
    model.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(ValueError, match="as `adapter=`"):
        export_hf_safetensors(source, tmp_path / "tuned", weights=model.state_dict())
    with pytest.raises(ValueError, match="num_labels"):
        export_hf_safetensors(source, tmp_path / "tuned", adapter=adapter)
    before = torch.get_rng_state()
    tuned = export_hf_safetensors(source, tmp_path / "tuned", adapter=adapter, config_changes={"num_labels": 3})
    assert torch.equal(before, torch.get_rng_state())
    assert_same_weights(hf.AutoModelForSequenceClassification.from_pretrained(tuned), model.merge_and_unload())


def test_loading_below_dora_is_refused(hf, tmp_path):
    import peft

    model = hf.AutoModelForCausalLM.from_pretrained(source := save_tiny("llama", tmp_path))
    with pytest.raises(ValueError, match="before `get_peft_model`"):
        load_hf_weights(peft.get_peft_model(model, peft.LoraConfig(use_dora=True)), source)


def test_built_in_rules_refuse_another_family(tmp_path):
    with pytest.raises(ValueError, match=r"'mixtral' model.*cover llama"):
        convert_hf_safetensors_multiprocess(save_tiny("mixtral", tmp_path / "source"), tmp_path / "converted", "litgpt")


@pytest.mark.parametrize("labels", [["score"], ["a", "b"], ["a", "b", "c"]])
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
@pytest.mark.filterwarnings("ignore")
def test_a_classifier_is_exported_with_its_config(hf, tmp_path, name, labels):
    source, auto_class = save_tiny(name, tmp_path / "source"), hf.AutoModelForSequenceClassification
    model = Lite("cpu").setup_pretrained(auto_class, source, id2label=dict(enumerate(labels)), pad_token_id=5)
    tuned = export_hf_safetensors(source, tmp_path / "tuned", weights=model.state_dict(), config_changes=model.config)
    actual = auto_class.from_pretrained(tuned)
    assert (list(actual.config.id2label.values()), actual.config.pad_token_id) == (labels, 5)
    assert actual.config.architectures == [type(actual).__name__]
    assert_same_weights(actual, model)


def test_a_config_with_infinity_is_exported(hf, tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "num_hidden_layers": 1}
    (model := hf.Mamba2ForCausalLM(hf.Mamba2Config(**sizes, tie_word_embeddings=True))).save_pretrained(tmp_path / "a")
    tuned = export_hf_safetensors(tmp_path / "a", tmp_path / "b", weights=model.state_dict())
    assert load_file(tuned / "model.safetensors").keys() == load_file(tmp_path / "a" / "model.safetensors").keys()


@pytest.mark.parametrize(("lost", "options"), [("masked_spec_embed", {}), ("projector.bias", {"strict": False})])
def test_a_weight_that_may_be_missing_gets_a_warning(hf, tmp_path, lost, options):
    source = save_tiny("wav2vec2", tmp_path)
    kept = {key: value for key, value in load_file(source / "model.safetensors").items() if not key.endswith(lost)}
    save_file({key: value.clone() for key, value in kept.items()}, source / "model.safetensors")
    with pytest.warns(UserWarning, match=lost):
        model = Lite("cpu").setup_pretrained(hf.AutoModelForAudioClassification, source, **options)
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PromptTuningConfig", {"num_virtual_tokens": 2}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 2}),
        ("LoraConfig", {"trainable_token_indices": [3, 4]}),
        ("IA3Config", {}),
        ("AdaLoraConfig", {"total_step": 10}),
    ],
)
def test_other_kinds_of_adapter_compute_what_they_do_after_from_pretrained(hf, tmp_path, kind, options):
    import peft

    def adapt(model):
        return peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **options))

    source, tokens = save_tiny("llama", tmp_path), torch.arange(3, 8)[None]
    model = Lite("cpu").setup_pretrained(hf.AutoModelForCausalLM, source, adapt=adapt)
    expected = adapt(hf.AutoModelForCausalLM.from_pretrained(source))
    drawn = {key: value for key, value in model.state_dict().items() if "prompt_encoder" in key}
    expected.load_state_dict(drawn, strict=False)
    assert_close(model(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize("shape", [(8, 8), (16, 4), (64, 1)])
def test_mixtral_on_64_ranks_fits_a_card(hf, shape):
    with torch.device("meta"):
        net = hf.MixtralForCausalLM(hf.MixtralConfig())
    layouts = LayoutMap.from_tp_plan(net, DeviceMesh(shape, ["data", "model"]), data_axis="data")
    assert layouts["model.layers.3.mlp.experts.down_proj"].axes == ("model", "data", None)
    whole = 16 * sum(weight.numel() for weight in net.parameters())
    assert ModelParallel(layout_map=layouts).dry_run(net).total_bytes == pytest.approx(whole / 64, rel=0.01)
    assert whole / 64 < 11 * 2**30
