"""Checkpoints and converted weights of the first release can be read, and are still written with the same keys."""

import json
import runpy
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fabric_compat.checkpoint import Checkpoint, MultihostCheckpoint, load_state_dict
from fabric_compat.weights import export_hf_safetensors
from support.formats import list_keys_of_format_1

SAMPLES = Path(__file__).parent / "samples" / "release-1"
MANIFEST = "fabric-compat-weights.json"


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return import_module("sample_program")


def copy_sample(name, folder):
    return shutil.copytree(SAMPLES / name, folder / f"released-{name}")


def read_folder(folder):
    contents = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as shard:
            contents[file.name] = shard.metadata(), {key: value.tolist() for key, value in load_file(file).items()}
    return contents


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_training_resumes_to_the_numbers_of_an_uninterrupted_run(program, tmp_path):
    uninterrupted = program.Training("cpu").run(tmp_path / "run", seed=0)
    resumed = program.Training("cpu").run(copy_sample("training", tmp_path), seed=5, resume=True)
    torch.testing.assert_close(resumed, uninterrupted)


def test_training_writes_the_released_keys(program, tmp_path):
    program.Training("cpu").run(tmp_path, seed=0)
    assert list_keys_of_format_1(program, tmp_path) == program.list_stored_keys(SAMPLES / "training")


def test_every_type_tag_is_read(program):
    values = load_state_dict(SAMPLES / "values")
    for name, expected in program.make_plain_values().items():
        assert type(values[name]) is type(expected), name
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(values[name], expected)
        elif isinstance(expected, (np.ndarray, np.generic)):
            np.testing.assert_array_equal(values[name], expected, strict=True)
        else:
            assert repr(values[name]) == repr(expected)


def test_every_type_tag_is_written(program, tmp_path):
    Checkpoint(tmp_path).save(program.make_plain_values())
    assert list_keys_of_format_1(program, tmp_path) == program.list_stored_keys(SAMPLES / "values")


@pytest.mark.parametrize("host", [0, 1])
def test_hosts_pass_over_an_abandoned_checkpoint(host, tmp_path):
    checkpoint = MultihostCheckpoint(copy_sample("hosts", tmp_path) / "run", host_id=host)
    assert checkpoint.restore({"step": 0}) == {"step": 2}


def test_hosts_write_the_released_keys(program, tmp_path):
    program.save_on_two_hosts(tmp_path / "run")
    assert list_keys_of_format_1(program, tmp_path) == program.list_stored_keys(SAMPLES / "hosts")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_format_2_resumes_and_is_still_written_with_its_keys(program, tmp_path):
    sample, run = SAMPLES.parent / "checkpoint-2", runpy.run_path(SAMPLES.parent / "write_checkpoint_2_sample.py")
    resumed = run["sample_run"](shutil.copytree(sample, tmp_path / "resumed"), 6, seed=1)
    torch.testing.assert_close(resumed, run["sample_run"](tmp_path / "whole", 6), rtol=0, atol=1e-2)
    run["sample_run"](tmp_path / "again", 3)
    assert program.list_stored_keys(tmp_path / "again") == program.list_stored_keys(sample)


def test_the_shards_of_a_mesh_are_joined(program):
    torch.testing.assert_close(load_state_dict(SAMPLES / "mesh")["model"], program.make_layer().state_dict())


def test_converted_weights_are_exported_as_they_were(program, tmp_path):
    export_hf_safetensors(SAMPLES / "converted", tmp_path / "back")
    (file,) = (tmp_path / "back").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), program.HF_WEIGHTS, rtol=0, atol=0)
    manifests = [json.loads((folder / MANIFEST).read_text()) for folder in (tmp_path / "back", SAMPLES / "exported")]
    assert manifests[0] == manifests[1]


def test_conversion_writes_the_released_files(program, tmp_path):
    program.convert_weights(tmp_path / "source", tmp_path / "converted")
    assert read_folder(tmp_path / "converted") == read_folder(SAMPLES / "converted")
