"""Users' own rules, the stored formats, and the ways in which people save text files."""

import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.weights import WeightRules
from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights.files import text as _text
from fabric_compat.weights.planning.names import backwards, forwards
from support import SAMPLES
from support.hf_folders import FUSE, INDEX, assert_same, tensors_in, write_folder

SAMPLE = SAMPLES / "weights-1"
TEXT = (SAMPLE / "rules.toml").read_text()


def test_python_and_toml_give_equal_frozen_rules(tmp_path):
    rules = WeightRules({"model.layers": "blocks"}, [{"parts": ["a", "b"], "into": "ab", "order": "stacked"}])
    (path := tmp_path / "mine.toml").write_text(
        'Version = 1\nfuse = [{parts = ["a", "b"], into = "ab", ORDER = "Stacked"}]\n[RENAME]\nmodel.layers = "blocks"'
    )
    assert {rules} == {WeightRules.from_toml(path), pickle.loads(pickle.dumps(rules))}
    assert WeightRules.from_toml(path).name == "mine"
    with pytest.raises(AttributeError):
        rules.name = "other"


def test_the_longest_match_wins_and_nothing_is_renamed_twice():
    rename = forwards(WeightRules({"a": "b", "b": "a", "a.c": "d"}))
    assert [rename(key).key for key in ("a.b.a", "a.c.b", "aa.xb")] == ["b.a.b", "d.a", "aa.xb"]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(
        st.sampled_from(["model", "layers", "0", "mlp", "down_proj", "self_attn", "o_proj", "lm_head", "weight"]),
        min_size=1,
    )
)
def test_renaming_back_undoes_renaming(segments):
    rules, key = WeightRules.from_toml(SAMPLE / "rules.toml"), ".".join(segments)
    assert backwards(rules)(forwards(rules)(key).key).key == key


SAVINGS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.replace("Rules", "Règles").replace("llama", "llamá").encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}".replace("\n", " \t\n\n").encode(),
    "upper case": lambda text: (
        text.replace("num_", "NUM_").replace("weight_map", "Weight_Map").replace("into", "INTO").encode()
    ),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_files_saved_another_way_give_the_same_weights(tmp_path, name):
    source = write_folder(tmp_path / "src")
    expected = tensors_in(convert(source, tmp_path / "clean", SAMPLE / "rules.toml", FUSE))
    (rules := tmp_path / "RULES.TOML").write_text(TEXT)
    for path in (rules, source / "config.json", source / INDEX):
        path.write_bytes(SAVINGS[name](path.read_text()))
    assert_same(tensors_in(convert(source, tmp_path / "dst", str(rules), FUSE)), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "no version"),
        ("version = 1", "version = 2", "version 2, not 1. Upgrade"),
        ("[rename]", "[renames]", "Did you mean 'rename'"),
        ("optional", "optinal", r"fuse\[1\] has no setting 'optinal'. Did you mean 'optional'"),
        ("optional = true", "optional = 1", "must be true or false"),
        ('"grouped"', '"gruoped"', "Did you mean 'grouped'"),
        ('"stacked"', '"flat"', "query, key and value"),
        ('into = "mlp.gate_up"', "", r"fuse\[1\].into is None"),
        ('"mlp.gate_up"', '"attention.qkv"', "result of two fusions"),
        ('"mlp.up_proj"', '"self_attn.v_proj"', "fused twice"),
        ('"model.layers"', '"model.layers.*"', "without patterns"),
        ('"head"', "3", r"rename\['lm_head'\] is 3"),
        ('lm_head = "head"', 'model.norm = "n"', "renamed twice"),
        ('"head"', "head", "not valid TOML.*line 14.*in 'lm_head = head'"),
        ("version = 1", "version =\xa01", r"in 'version =\\xa01'"),
        pytest.param(TEXT, " \n", "is empty", id="blank"),
        pytest.param(TEXT, "version = 1", "are empty", id="no rules"),
        pytest.param('"head"', "[" * 5000 + "]" * 5000, "nested more than 100", id="deep"),
        pytest.param("lm_head", "a." * 50_000 + "a", "more than 100 dots", id="dotted"),
        pytest.param("# Rules", "#" * 2**20, "larger than 1 MiB", id="large"),
    ],
)
def test_a_faulty_rule_file_names_the_place(tmp_path, old, new, message):
    (path := tmp_path / "mine.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        WeightRules.from_toml(path)


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_past_the_limits(tmp_path, name):
    source = write_folder(tmp_path / "src")
    for depth in (101, 100_000):
        (source / name).write_text('{"a":' * depth + "1" + "}" * depth)
        with pytest.raises(ValueError, match=f"{name} is nested more than 100"):
            convert(source, tmp_path / "dst", "litgpt")
    os.truncate(source / name, _text.MAX_JSON_BYTES + 1)
    with pytest.raises(ValueError, match=f"{name} is larger than 128 MiB"):
        convert(source, tmp_path / "dst", "litgpt")
