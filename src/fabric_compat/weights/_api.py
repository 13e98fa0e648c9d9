"""The public functions for Hugging Face weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.weights import jobs
from fabric_compat.weights._schemes import resolve_rules
from fabric_compat.weights.files.folder import list_weight_files, parse_path, read_folder
from fabric_compat.weights.files.manifest import read_manifest
from fabric_compat.weights.planning.names import changes_any
from fabric_compat.weights.planning.plan import ConversionPlan
from fabric_compat.weights.planning.settings import parse_count

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from fabric_compat.weights.live.loading import LoadedKeys

PathLike = str | os.PathLike[str]


def convert_hf_safetensors_multiprocess(
    src_dir: PathLike, dst_dir: PathLike, model: object, config: object = None, *, workers: int | None = None
) -> Path:
    """Write Hugging Face weights to a new folder, in the layout of your model. Call this in one process.

    Args:
        src_dir: A folder, or the name of a model on the hub.
        dst_dir: The folder to write. It is replaced in one step, and only if an earlier conversion wrote it.
        model: `"mindformers"`, `"litgpt"`, a `WeightRules`, a TOML file, or a class with one of these as
            `weight_rules`.
        config: An object or mapping with `num_heads`, `n_kv_heads`, `hidden_size` and `qkv_concat`. What it lacks is
            read from `config.json`.
        workers: At most this many shards are written at a time.

    Returns:
        `dst_dir`, as a path.

    Raises:
        ValueError: If the rules do not fit the weights, or a file is damaged. Nothing is written then.

    Example::

        convert_hf_safetensors_multiprocess("Llama-3.2-1B", "converted", "litgpt")
    """
    return _write(lambda: jobs.plan_conversion_job(src_dir, model, config), dst_dir, workers)


def export_hf_safetensors(
    src_dir: PathLike,
    dst_dir: PathLike,
    *,
    weights: Mapping[str, Tensor] | PathLike | None = None,
    adapter: PathLike | None = None,
    rules: object = None,
    config_changes: object = None,
    workers: int | None = None,
) -> Path:
    """Write a folder that transformers loads, from tuned weights or a converted folder. Call this in one process.

    Args:
        src_dir: The Hugging Face model that `weights` or `adapter` started from, or a converted folder.
        dst_dir: The folder to write.
        weights: A `state_dict`, a file that holds one, or the folder of a `Checkpoint` or the path of one of its
            checkpoints. It is exported in place of the folder's own tensors.
        adapter: The folder of an adapter that peft has saved. It is merged into the weights of `src_dir`.
        rules: The rules, in any form that a conversion accepts. A converted folder has recorded its own.
        config_changes: Entries to change in `config.json`, as a mapping or as the `config` of the tuned model.
        workers: At most this many shards are written at a time.

    Returns:
        `dst_dir`, as a path.

    Raises:
        ValueError: If a weight is missing or has another shape. Nothing is written then.
    """
    return _write(lambda: jobs.plan_export_job(src_dir, weights, rules, config_changes, adapter), dst_dir, workers)


def _write(planning: Callable[[], ConversionPlan], dst_dir: object, workers: int | None) -> Path:
    destination, count = parse_path(dst_dir, "dst_dir"), None if workers is None else parse_count(workers, "workers")
    plan = planning()
    for warning in plan.warnings:
        warn_user(warning)
    jobs.write_plan(plan, destination, count)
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
    """Load Hugging Face weights into a model. Call this on every rank; each rank of a mesh reads only its slices.

    Args:
        model: The model, before or after `setup`.
        src: A Hugging Face folder, the name of a model on the hub, or a converted folder.
        rules: The rules for Hugging Face weights. The default is the model's `weight_rules`, if it has any.
        config: As for `convert_hf_safetensors_multiprocess`.
        strict: Whether a missing or an unexpected key is an error. A transformers model may always have another head
            than the checkpoint.
        num_hidden_layers: Load only this many layers, for a model that has only the first ones.

    Returns:
        A named tuple of `missing_keys` and `unexpected_keys`.

    Raises:
        ValueError: If the weights do not fit the model, which is then unchanged.
    """
    from fabric_compat.weights.live.loading import load

    layers = None if num_hidden_layers is None else parse_count(num_hidden_layers, "num_hidden_layers")
    return load(model, src, rules, config, strict, layers)


def contains_safetensors_files(path: PathLike) -> bool:
    """Return whether `path` is a folder with a safetensors file directly in it."""
    folder = parse_path(path, "path")
    return folder.is_dir() and bool(list_weight_files(folder))


def is_hf_safetensors_dir(path: PathLike, model: object) -> bool:
    """Return whether the rules of `model` would change a key of the weights in `path`.

    A converted folder gives `False`.
    """
    rules, folder = resolve_rules(model), parse_path(path, "path")
    if not contains_safetensors_files(folder) or read_manifest(folder) is not None:
        return False
    return changes_any(read_folder(folder).tensors, rules)
