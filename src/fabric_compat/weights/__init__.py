"""Hugging Face weights in and out of your own model class. Only loading and exporting live weights import torch."""

from fabric_compat.weights._api import (
    contains_safetensors_files,
    convert_hf_safetensors_multiprocess,
    export_hf_safetensors,
    is_hf_safetensors_dir,
    load_hf_weights,
)
from fabric_compat.weights._fusion import qkv_concat_hf2mg
from fabric_compat.weights._rules import WeightRules

__all__ = [
    "WeightRules",
    "contains_safetensors_files",
    "convert_hf_safetensors_multiprocess",
    "export_hf_safetensors",
    "is_hf_safetensors_dir",
    "load_hf_weights",
    "qkv_concat_hf2mg",
]
