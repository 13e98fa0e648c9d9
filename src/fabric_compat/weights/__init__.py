"""Hugging Face weights in and out of your own model class. Only loading and exporting live weights import torch."""

from fabric_compat.weights._api import (
    contains_safetensors_files,
    convert_hf_safetensors_multiprocess,
    export_hf_safetensors,
    is_hf_safetensors_dir,
    load_hf_weights,
)
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights.planning.fusion import qkv_concat_hf2mg

__all__ = [
    "WeightRules",
    "contains_safetensors_files",
    "convert_hf_safetensors_multiprocess",
    "export_hf_safetensors",
    "is_hf_safetensors_dir",
    "load_hf_weights",
    "qkv_concat_hf2mg",
]
