"""The public functions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_compat.weights import jobs
from fabric_compat.weights._schemes import rules_of
from fabric_compat.weights.files.folder import path_of, read_folder, weight_files
from fabric_compat.weights.files.manifest import read_record
from fabric_compat.weights.planning.names import changes_any
from fabric_compat.weights.planning.plan import Plan
from fabric_compat.weights.planning.settings import count_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from fabric_compat.weights.live.loading import LoadedKeys

PathLike = str | os.PathLike[str]


def convert_hf_safetensors_multiprocess(
    src_dir: PathLike, dst_dir: PathLike, model: object, config: object = None, *, workers: int | None = None
) -> Path:
    """Write the Hugging Face weights of `src_dir`, a folder or a hub model's name, to `dst_dir` in another layout.

    `model` is "mindformers", "litgpt", a `WeightRules`, a TOML file, or a class with one of these as `weight_rules`.
    `config` is an object or mapping with `num_heads`, `n_kv_heads`, `hidden_size` and `qkv_concat`; what it lacks is
    read from `config.json`. Call it in one process. Returns `dst_dir`.
    """
    return _write(lambda: jobs.conversion(src_dir, model, config), dst_dir, workers)


def export_hf_safetensors(
    src_dir: PathLike,
    dst_dir: PathLike,
    *,
    weights: Mapping[str, Tensor] | PathLike | None = None,
    rules: object = None,
    config_changes: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Path:
    """Turn the converted folder `src_dir` back into one that transformers loads. Returns `dst_dir`.

    `weights`, a `state_dict` or a file that holds one, takes the place of the folder's own tensors. With `rules`,
    `src_dir` may also be the Hugging Face model that they started from. `config_changes` goes into `config.json`.
    Call it in one process.
    """
    return _write(lambda: jobs.export(src_dir, weights, rules, config_changes), dst_dir, workers)


def _write(planning: Callable[[], Plan], dst_dir: object, workers: int | None) -> Path:
    destination, count = path_of(dst_dir, "dst_dir"), None if workers is None else count_of(workers, "workers")
    plan = planning()
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=3)
    jobs.carry_out(plan, destination, count)
    return destination


def load_hf_weights(
    model: Module,
    src: PathLike,
    rules: object = None,
    config: object = None,
    *,
    strict: bool = True,
    num_hidden_layers: int | None = None,
) -> LoadedKeys:
    """Fill `model` from a Hugging Face folder, a hub model's name or a converted folder. Call it on every rank.

    Hugging Face weights pass through `rules`, or else through the model's `weight_rules` if it has any. Each rank of
    a mesh reads only its slices. Returns `missing_keys` and `unexpected_keys`; with `strict`, either is an error.
    `num_hidden_layers` passes over the later layers of the checkpoint, for a model that has only its first ones.
    """
    from fabric_compat.weights.live.loading import load

    layers = None if num_hidden_layers is None else count_of(num_hidden_layers, "num_hidden_layers")
    return load(model, src, rules, config, strict, layers)


def contains_safetensors_files(path: PathLike) -> bool:
    """Whether `path` is a folder with a safetensors file directly in it."""
    folder = path_of(path, "path")
    return folder.is_dir() and bool(weight_files(folder))


def is_hf_safetensors_dir(path: PathLike, model: object) -> bool:
    """Whether the rules of `model` would change some key of the weights in `path`. False for a converted folder."""
    rules, folder = rules_of(model), path_of(path, "path")
    if not contains_safetensors_files(folder) or read_record(folder) is not None:
        return False
    return changes_any(read_folder(folder).tensors, rules)
