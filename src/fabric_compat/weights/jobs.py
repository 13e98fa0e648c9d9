"""The steps that the public functions and the command share: make a plan from the arguments, then write it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import Json
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights._schemes import resolve_rules
from fabric_compat.weights.files.destination import check_destination, staging
from fabric_compat.weights.files.folder import HEAD, MANIFEST, Folder, read_folder
from fabric_compat.weights.files.hub import resolve_source
from fabric_compat.weights.files.manifest import Manifest, check_same_rules, manifest_to_json, read_manifest
from fabric_compat.weights.files.pool import write_shards
from fabric_compat.weights.files.tensors import TensorEntry
from fabric_compat.weights.files.text import format_value
from fabric_compat.weights.planning.from_hf import plan_conversion, plan_unchanged
from fabric_compat.weights.planning.names import changes_any
from fabric_compat.weights.planning.plan import ConversionPlan
from fabric_compat.weights.planning.settings import Settings, parse_settings
from fabric_compat.weights.planning.to_hf import make_blank_manifest, plan_export


def plan_conversion_job(source: object, model: object, config: object) -> ConversionPlan:
    rules, given = resolve_rules(model), parse_settings(config)
    path = resolve_source(source, "src_dir")
    if read_manifest(path) is not None:
        raise ValueError(f"{path} has been converted already. Start from the Hugging Face folder, or export this one.")
    return plan_conversion(read_folder(path), rules, given)


def plan_export_job(
    source: object, weights: object, model: object, config_changes: object, adapter: object = None
) -> ConversionPlan:
    rules = None if model is None else resolve_rules(model)
    folder = read_folder(resolve_source(source, "src_dir"))
    changes = _parse_changes(config_changes, folder)
    if adapter is not None:
        if weights is not None or rules is not None:
            raise ValueError("adapter is merged into the weights of src_dir, so leave out `weights` and `rules`.")
        from fabric_compat.weights.live.transformers_export import merge_adapter

        weights, changes = merge_adapter(folder, adapter, changes)
    if weights is None:
        return plan_export(folder, _find_manifest(folder, rules, None), folder.tensors, changes)
    return _plan_tuned_export(folder, weights, rules, changes)


def _parse_changes(given: object, folder: Folder) -> Json:
    if has_base_named(type(given), "transformers", "PreTrainedConfig"):
        from fabric_compat.weights.live.transformers_export import list_config_changes

        return list_config_changes(folder, given)
    try:
        changes: Json = json.loads(json.dumps(dict(given or {})))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise ValueError(f"config_changes must map names to values of JSON, but is {format_value(given)}.") from None
    return changes


def _plan_tuned_export(folder: Folder, weights: object, rules: WeightRules | None, changes: Json) -> ConversionPlan:
    from fabric_compat.weights.live.transformers_export import convert_to_saved_layout
    from fabric_compat.weights.live.tuned import read_tuned_tensors

    tuned = read_tuned_tensors(weights)
    if any(".base_layer." in key for key in tuned):
        raise ValueError(
            "weights has peft's adapters. Save them with the model's `save_pretrained`, and pass that folder as "
            "`adapter=` in place of `weights=`."
        )
    if rules is None and read_manifest(folder.path) is None:
        saved = convert_to_saved_layout(folder, _get_manifest(plan_unchanged(folder)), tuned, changes)
        if saved is not None:
            plan = plan_export(folder, saved.manifest, saved.tensors, saved.changes)
            return replace(plan, warnings=(*plan.warnings, *saved.warnings))
    return plan_export(folder, _find_manifest(folder, rules, tuned), tuned, changes)


def _find_manifest(folder: Folder, rules: WeightRules | None, tuned: Mapping[str, TensorEntry] | None) -> Manifest:
    if (manifest := read_manifest(folder.path)) is not None:
        check_same_rules(manifest, rules or manifest.rules, folder.path)
        return manifest
    if rules is None and tuned is not None and not (folder.tensors.keys() - {HEAD}).isdisjoint(tuned):
        return _get_manifest(plan_unchanged(folder))
    if rules is None:
        raise ValueError(f"{folder.path} has no {MANIFEST} from a conversion. Pass a converted folder, or the rules.")
    if not changes_any(folder.tensors, rules):
        return make_blank_manifest(folder, rules)
    if tuned is None:
        raise ValueError(f"{folder.path} is in Hugging Face's layout already. Pass the weights to export with it.")
    return _get_manifest(plan_conversion(folder, rules, Settings(), tuned))


def _get_manifest(plan: ConversionPlan) -> Manifest:
    assert plan.manifest is not None
    return plan.manifest


def write_plan(
    plan: ConversionPlan,
    destination: Path,
    workers: int | None,
    on_written: Callable[[int], object] = lambda size: None,
) -> None:
    files = [*(shard.name for shard in plan.shards), *(copy.as_posix() for copy in plan.copies), *plan.documents]
    try:
        check_destination(destination, plan)
        with staging(destination, plan) as folder:
            for copy in plan.copies:
                (folder / copy).parent.mkdir(exist_ok=True)
                shutil.copyfile(plan.source / copy, folder / copy)
            for name, table in plan.documents.items():
                (folder / name).write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
            (folder / MANIFEST).write_text(json.dumps(manifest_to_json(plan.manifest, files)) + "\n", encoding="utf-8")
            write_shards(plan, folder, workers, on_written)
    except OSError as error:
        failure = type(error)(f"Cannot write {destination}, which is as it was: {error}")
        failure.errno = error.errno
        raise failure from None
