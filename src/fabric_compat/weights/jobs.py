"""The steps that the public functions and the command share: make a plan from the arguments, then write it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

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
    source: object, weights: object, model: object, changes: Mapping[str, object] | None
) -> ConversionPlan:
    rules = None if model is None else resolve_rules(model)
    try:
        changes = json.loads(json.dumps(dict(changes or {})))
    except (TypeError, ValueError):
        raise ValueError(f"config_changes must map names to values of JSON, but is {format_value(changes)}.") from None
    folder = read_folder(resolve_source(source, "src_dir"))
    tuned = None
    if weights is not None:
        from fabric_compat.weights.live.tuned import read_tuned_tensors

        tuned = read_tuned_tensors(weights)
    manifest = _find_manifest(folder, rules, tuned)
    return plan_export(folder, manifest, folder.tensors if tuned is None else tuned, changes or {})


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
    files = [*(shard.name for shard in plan.shards), *(copy.name for copy in plan.copies), *plan.documents]
    try:
        check_destination(destination, plan)
        with staging(destination, plan) as folder:
            for copy in plan.copies:
                shutil.copyfile(copy, folder / copy.name)
            for name, table in plan.documents.items():
                (folder / name).write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
            (folder / MANIFEST).write_text(json.dumps(manifest_to_json(plan.manifest, files)) + "\n", encoding="utf-8")
            write_shards(plan, folder, workers, on_written)
    except OSError as error:
        failure = type(error)(f"Cannot write {destination}, which is as it was: {error}")
        failure.errno = error.errno
        raise failure from None
