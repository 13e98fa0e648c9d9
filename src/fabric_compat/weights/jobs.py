"""The steps that the functions and the command share: plan from the arguments, then carry the plan out."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights._schemes import rules_of
from fabric_compat.weights.files.destination import check_destination, staging
from fabric_compat.weights.files.folder import HEAD, RECORD, Folder, read_folder
from fabric_compat.weights.files.hub import source_folder
from fabric_compat.weights.files.manifest import Record, read_record, refuse_other_rules, table_for
from fabric_compat.weights.files.pool import write_shards
from fabric_compat.weights.files.tensors import Stored
from fabric_compat.weights.files.text import shown
from fabric_compat.weights.planning.from_hf import plan_conversion, plan_unchanged
from fabric_compat.weights.planning.names import changes_any
from fabric_compat.weights.planning.plan import Plan
from fabric_compat.weights.planning.settings import Settings, from_argument
from fabric_compat.weights.planning.to_hf import blank_record, plan_export


def conversion(source: object, model: object, config: object) -> Plan:
    rules, given = rules_of(model), from_argument(config)
    path = source_folder(source, "src_dir")
    if read_record(path) is not None:
        raise ValueError(f"{path} has been converted already. Start from the Hugging Face folder, or export this one.")
    return plan_conversion(read_folder(path), rules, given)


def export(source: object, weights: object, model: object, changes: Mapping[str, Any] | None) -> Plan:
    rules = None if model is None else rules_of(model)
    try:
        changes = json.loads(json.dumps(dict(changes or {})))
    except (TypeError, ValueError):
        raise ValueError(f"config_changes must map names to values of JSON, but is {shown(changes)}.") from None
    folder = read_folder(source_folder(source, "src_dir"))
    tuned = None
    if weights is not None:
        from fabric_compat.weights.live.tuned import tuned_tensors

        tuned = tuned_tensors(weights)
    record = _way_back(folder, rules, tuned)
    return plan_export(folder, record, folder.tensors if tuned is None else tuned, changes or {})


def _way_back(folder: Folder, rules: WeightRules | None, tuned: Mapping[str, Stored] | None) -> Record:
    if (record := read_record(folder.path)) is not None:
        refuse_other_rules(record, rules or record.rules, folder.path)
        return record
    if rules is None and tuned is not None and not (folder.tensors.keys() - {HEAD}).isdisjoint(tuned):
        return _record_of(plan_unchanged(folder))
    if rules is None:
        raise ValueError(f"{folder.path} has no {RECORD} from a conversion. Pass a converted folder, or the rules.")
    if not changes_any(folder.tensors, rules):
        return blank_record(folder, rules)
    if tuned is None:
        raise ValueError(f"{folder.path} is in Hugging Face's layout already. Pass the weights to export with it.")
    return _record_of(plan_conversion(folder, rules, Settings(), tuned))


def _record_of(plan: Plan) -> Record:
    assert plan.record is not None
    return plan.record


def carry_out(
    plan: Plan, destination: Path, workers: int | None, on_written: Callable[[int], object] = lambda size: None
) -> None:
    files = [*(shard.name for shard in plan.shards), *(copy.name for copy in plan.copies), *plan.documents]
    try:
        check_destination(destination, plan)
        with staging(destination, plan) as folder:
            for copy in plan.copies:
                shutil.copyfile(copy, folder / copy.name)
            for name, table in plan.documents.items():
                (folder / name).write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
            (folder / RECORD).write_text(json.dumps(table_for(plan.record, files)) + "\n", encoding="utf-8")
            write_shards(plan, folder, workers, on_written)
    except OSError as error:
        failure = type(error)(f"Cannot write {destination}, which is as it was: {error}")
        failure.errno = error.errno
        raise failure from None
