"""Taking weights back to Hugging Face's layout after training."""

import os

import pytest
import torch
from safetensors.torch import save_file

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import export_hf_safetensors as export
from support.hf_folders import (
    CONFIG,
    EMBEDDING,
    FUSE,
    INDEX,
    QKV,
    RECORD,
    assert_same,
    llama_weights,
    read_json,
    tensors_in,
    write_folder,
)

pytestmark = pytest.mark.filterwarnings("error")
TIED = {**CONFIG, "tie_word_embeddings": True}


def doubled(tensors):
    return {key: 2 * tensor for key, tensor in tensors.items()}


@pytest.fixture
def converted(tmp_path):
    return convert(write_folder(tmp_path / "src"), tmp_path / "converted", "mindformers", FUSE)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def saved(content, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


FORMS = {
    "mapping": lambda state, root: state,
    "parameters": lambda state, root: {
        key: torch.nn.Parameter(tensor.t().contiguous().t()) for key, tensor in state.items()
    },
    "numpy": lambda state, root: {key: tensor.numpy() for key, tensor in state.items()},
    "old wrapper": lambda state, root: {f"_module.module._orig_mod.{key}": tensor for key, tensor in state.items()},
    "safetensors": lambda state, root: saved(state, root / "tuned.safetensors"),
    "file": lambda state, root: str(saved(state, root / "tuned.pt")),
    "checkpoint": lambda state, root: saved(
        {"model": state, "step": 3, "optimizer": {"state": {}}}, root / "last.ckpt"
    ),
    "run": lambda state, root: os.path.dirname(Checkpoint(root / "run").save({"net": state, "step": 3})),
    "one of a run": lambda state, root: Checkpoint(root / "run").save({"model": state, "ema": {"a": torch.ones(1)}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_tuned_weights_take_the_place_of_the_folders_own(tmp_path, converted, out, form):
    export(converted, out, weights=FORMS[form](doubled(tensors_in(converted)), tmp_path))
    assert_same(tensors_in(out), doubled(llama_weights()))
    for name in (INDEX, "config.json"):
        assert read_json(out / name) == read_json(tmp_path / "src" / name)


@pytest.mark.parametrize("config", [FUSE, None])
def test_with_rules_the_original_folder_serves_as_well(tmp_path, out, config):
    source = write_folder(tmp_path / "src")
    state = doubled(tensors_in(convert(source, tmp_path / "converted", "mindformers", config)))
    assert_same(tensors_in(export(source, out, weights=state, rules="mindformers")), doubled(llama_weights()))


@pytest.mark.parametrize("rules", ["mindformers", "litgpt"])
def test_the_rules_run_backwards_without_a_record(tmp_path, out, rules):
    converted = convert(write_folder(tmp_path / "src"), tmp_path / "converted", rules, FUSE)
    (converted / RECORD).unlink()
    with pytest.raises(ValueError, match="Pass a converted folder, or the rules"):
        export(converted, out)
    assert_same(tensors_in(export(converted, out, rules=rules)), llama_weights())
    assert read_json(out / INDEX)["weight_map"].keys() == llama_weights().keys()


def test_config_json_follows_a_new_dtype(tmp_path, out):
    source = write_folder(tmp_path / "src", llama_weights(dtype=torch.bfloat16), {**CONFIG, "dtype": "bfloat16"})
    converted = convert(source, tmp_path / "converted", "litgpt")
    export(converted, out, weights={key: tensor.float() for key, tensor in tensors_in(converted).items()})
    assert read_json(out / "config.json") == CONFIG
    assert read_json(out / INDEX)["metadata"]["total_size"] == 2 * read_json(source / INDEX)["metadata"]["total_size"]


def test_a_head_stays_tied_unless_training_has_parted_it(tmp_path, out):
    converted = convert(write_folder(tmp_path / "src", config=TIED), tmp_path / "converted", "mindformers", FUSE)
    state = tensors_in(converted)
    export(converted, out, weights={**state, "lm_head.weight": state[EMBEDDING].clone()})
    assert_same(tensors_in(out), llama_weights(TIED))
    assert read_json(out / "config.json") == TIED
    with pytest.warns(UserWarning, match="does not tie them"):
        export(converted, out, weights={**state, "lm_head.weight": state[EMBEDDING] + 1})
    assert_same(tensors_in(out), {**llama_weights(TIED), "lm_head.weight": state[EMBEDDING] + 1})
    assert read_json(out / "config.json") == CONFIG


def test_fewer_layers_more_tokens_and_a_new_head(converted, out):
    state = {key: tensor for key, tensor in tensors_in(converted).items() if ".layers.1." not in key}
    state |= {EMBEDDING: torch.ones(13, 12), "lm_head.weight": torch.zeros(13, 12), "score.weight": torch.ones(2)}
    with pytest.warns(UserWarning, match="did not have: score.weight"):
        export(converted, out, weights=state, config_changes=(changes := {"num_hidden_layers": 1, "vocab_size": 13}))
    assert read_json(out / "config.json") == {**CONFIG, **changes}
    assert tensors_in(out).keys() == {*llama_weights({**CONFIG, **changes}), "score.weight"}
    assert torch.equal(tensors_in(out)["model.embed_tokens.weight"], state[EMBEDDING])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda state: {"weights": {QKV: state[QKV]}}, "The weights lack"),
        (lambda state: {"weights": {**state, QKV: state[QKV][:12]}}, r"shape \[12, 12\], not \[24, 12\]"),
        (lambda state: {"weights": {**state, EMBEDDING: torch.ones(13, 12)}}, "vocab_size"),
        (lambda state: {"weights": {**state, QKV: state[QKV].to("meta")}}, "on meta"),
        (lambda state: {"weights": {**state, "step": 3}}, "is 3, not a tensor"),
        (lambda state: {"weights": {**state, QKV[:-6] + "lora_A": torch.ones(24, 2)}}, "merge its adapters"),
        (lambda state: {"weights": {"model": state, "ema": state}}, "several state_dicts: 'model', 'ema'"),
        (lambda state: {"weights": torch.nn.Linear(1, 1)}, r"is a Linear.*state_dict\(\)"),
        (lambda state: {"weights": "nowhere.pt"}, "There is no file"),
        (lambda state: {"weights": __file__}, "is damaged"),
        (lambda state: {"rules": "litgpt"}, r"other rules \(mindformers\)"),
        (lambda state: {"config_changes": {"num_hidden_layers": 3}}, "have 2 layers"),
        (lambda state: {"config_changes": {"dtype": torch.half}}, "values of JSON"),
    ],
)
def test_what_would_give_another_model_is_refused(converted, out, arguments, message):
    with pytest.raises(ValueError, match=message):
        export(converted, out, **arguments(tensors_in(converted)))
    assert not out.exists()


def test_additional_chat_templates_travel_with_the_weights(tmp_path):
    (templates := write_folder(tmp_path / "source") / "additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").write_text("with tools")
    for _ in range(2):
        export(convert(tmp_path / "source", tmp_path / "converted", "litgpt"), tmp_path / "back")
    assert (tmp_path / "back" / templates.name / "tool_use.jinja").read_text() == "with tools"
    (tmp_path / "back" / templates.name / "mine.jinja").write_text("mine")
    with pytest.raises(ValueError, match=r"mine\.jinja"):
        export(tmp_path / "converted", tmp_path / "back")


def test_a_key_with_a_newline_is_quoted(tmp_path):
    source = write_folder(tmp_path / "source", {**llama_weights(), "odd\nkey": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"'odd\\nkey'"):
        convert(source, tmp_path / "converted", "litgpt")
