"""Rule files and converted folders that an earlier version of this package wrote still open."""

import runpy
import shutil

from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from fabric_compat.weights import export_hf_safetensors
from support import SAMPLES
from support.hf_folders import FUSE, assert_same, contents, tensors_in, without_record, write_folder

SAMPLE = SAMPLES / "weights-1"
WRITTEN = runpy.run_path(str(SAMPLE.parent / "write_weights_sample.py"))


def test_the_samples_of_format_1_still_open(tmp_path):
    source = write_folder(tmp_path / "src", WRITTEN["TENSORS"], WRITTEN["CONFIG"], 2)
    assert without_record(export_hf_safetensors(SAMPLE / "converted", tmp_path / "back")) == contents(source)
    again = shutil.copytree(SAMPLE / "converted", tmp_path / "again")
    found = tensors_in(convert(source, again, str(SAMPLE / "rules.toml"), FUSE))
    assert_same(found, tensors_in(SAMPLE / "converted"))
    assert {key: tensor[:, 0].tolist() for key, tensor in found.items()} == {
        "embedding.weight": [0, 4, 8],
        "head.weight": [0, 4, 8],
        "blocks.0.attention.qkv.weight": [16, 20, 32, 48, 24, 28, 36, 52],
        "blocks.0.mlp.gate_up.weight": [64, 68, 72, 80, 84, 88],
    }
