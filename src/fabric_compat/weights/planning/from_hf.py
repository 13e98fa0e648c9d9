"""Plan a conversion from Hugging Face's layout to that of the rules. Nothing here reads a weight or writes a file."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fabric_compat.weights._rules import Fusion, WeightRules
from fabric_compat.weights._schemes import FAMILIES, SCHEMES
from fabric_compat.weights.files.folder import CONFIG, EMBEDDING, HEAD, NAME_MAP, Folder
from fabric_compat.weights.files.manifest import FORMAT, TAG, Manifest, Origin, SourceTensor
from fabric_compat.weights.files.tensors import TensorEntry
from fabric_compat.weights.files.text import format_some, format_value, normalize_keys
from fabric_compat.weights.planning import names
from fabric_compat.weights.planning.fusion import count_groups
from fabric_compat.weights.planning.plan import ConversionPlan, OutputTensor, Shard, files_by_key, index_by_key
from fabric_compat.weights.planning.settings import Settings, read_settings


def plan_conversion(
    folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str] = ()
) -> ConversionPlan:
    """Plan a conversion. If `qkv_concat` is not set, an optional fusion happens when its result is in `wanted`."""
    if not names.changes_any(folder.tensors, rules):
        raise ValueError(
            f"{folder.path} holds no Hugging Face weights that the rules ({rules.name}) would change. "
            f"Its keys are {format_some(folder.tensors) or 'none'}. Check the folder and the rules."
        )
    return _make_plan(folder, rules, given, wanted)


def plan_unchanged(folder: Folder) -> ConversionPlan:
    """Plan for a model with Hugging Face's own keys. Rules cannot be empty, so one key is renamed to itself."""
    # Nothing is fused, so the head counts do not matter. Some models have a list of them.
    config = folder.config and {name: value for name, value in folder.config.items() if "tie" in name.lower()}
    return _make_plan(replace(folder, config=config), WeightRules({HEAD: HEAD}, name="unchanged"), Settings(), ())


def _make_plan(folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str]) -> ConversionPlan:
    in_file = read_settings(folder.config, str(folder.path / CONFIG))
    settings = given.over(in_file)
    fusions = _choose_fusions(rules, settings.qkv_concat, wanted)
    rename = names.forwards(rules)
    outputs = index_by_key(_plan_outputs(folder.tensors, rename, fusions, settings))
    tie = (rename(HEAD).key, rename(EMBEDDING).key) if folder.omits_tied_head else None
    tie = None if tie is None or tie[0] in outputs else tie
    manifest = Manifest(
        rules,
        replace(settings, qkv_concat=bool(fusions)),
        {
            key: Origin(source.dtype, tuple(map(_describe_source, source.sources)), source.groups)
            for key, source in outputs.items()
        },
        {name: header.metadata for name, header in folder.shards.items()},
        folder.index,
        tie,
    )
    if tie and rules.write_tied_head:
        outputs[tie[0]] = OutputTensor(tie[0], (folder.tensors[EMBEDDING],))
    shards = tuple(_plan_shards(outputs, folder, rules))
    warnings = list(folder.warnings)
    if unknown := [key for key in folder.tensors if not (rename(key).is_known or names.as_part(key, fusions))]:
        _check_family(folder, rules, unknown)
        warnings.append(f"The rules ({rules.name}) do not know {format_some(unknown)}. They pass through.")
    if fusions and (differences := replace(given, qkv_concat=None).against(in_file)):
        warnings.append(f"config overrides {folder.path / CONFIG} with {', '.join(differences)}.")
    documents = {NAME_MAP: files_by_key(shards)} if folder.index else {}
    return ConversionPlan(folder.path, shards, folder.companions, documents, manifest, tuple(warnings))


def _check_family(folder: Folder, rules: WeightRules, unknown: Sequence[str]) -> None:
    """Refuse a model of a family for which built-in rules were not written, and whose keys they only half know."""
    family = normalize_keys(folder.config or {}).get("model_type")
    if rules in SCHEMES.values() and isinstance(family, str) and family.lower() not in FAMILIES:
        raise ValueError(
            f"{folder.path} is a {format_value(family)} model, but the rules ({rules.name}) cover "
            f"{', '.join(FAMILIES)}. They do not know {format_some(unknown)}. Write rules of your own, as "
            "`WeightRules` or a TOML file."
        )


def _choose_fusions(rules: WeightRules, qkv_concat: bool | None, wanted: Collection[str]) -> list[Fusion]:
    if qkv_concat and not rules.fuse:
        raise ValueError(f"qkv_concat is on, but the rules ({rules.name}) fuse nothing. Turn it off, or add a fusion.")
    if qkv_concat is False and rules.fuse and not any(fusion.optional for fusion in rules.fuse):
        raise ValueError(f"qkv_concat is False, but the rules ({rules.name}) always fuse. Leave it out.")
    if qkv_concat is None:
        return [
            fusion
            for fusion in rules.fuse
            if not fusion.optional or any(names.as_fused(key, [fusion]) for key in wanted)
        ]
    return [fusion for fusion in rules.fuse if qkv_concat or not fusion.optional]


def _plan_outputs(
    tensors: Mapping[str, TensorEntry], rename: names.Renamer, fusions: Sequence[Fusion], settings: Settings
) -> Iterator[OutputTensor]:
    members = {key: names.as_part(key, fusions) for key in tensors}
    yield from (OutputTensor(rename(key).key, (tensors[key],)) for key, member in members.items() if member is None)
    for member in dict.fromkeys(filter(None, members.values())):
        key = names.renamed_prefix(member, rename) + member.fusion.into + member.after
        check_fusable(member, key)
        if absent := [part for part in member.parts if part not in tensors]:
            raise ValueError(
                f"Cannot fuse {key}: the checkpoint has "
                f"{format_some(part for part in member.parts if part in tensors)} "
                f"but not {format_some(absent)}. Add the shard that holds the rest, or convert without fusing."
            )
        parts = tuple(tensors[part] for part in member.parts)
        if len({part.dtype for part in parts}) > 1:
            dtypes = ", ".join(part.dtype for part in parts)
            raise ValueError(f"Cannot fuse {key} from parts of the dtypes {dtypes}. Save them in one dtype.")
        yield OutputTensor(key, parts, count_groups(member.fusion.order, [part.shape for part in parts], settings, key))


def check_fusable(member: names.Member, key: str) -> None:
    """Accept only weights and biases. The rows of packed weights, scales and adapters are not output features."""
    if member.after not in ("", ".weight", ".bias"):
        raise ValueError(
            f"Only a weight and a bias can be fused or split, and {key} is neither. "
            "Dequantise the model or merge its adapters first."
        )


def _describe_source(tensor: TensorEntry) -> SourceTensor:
    assert tensor.path is not None
    return SourceTensor(tensor.key, tensor.path.name, tensor.shape)


def _plan_shards(outputs: Mapping[str, OutputTensor], folder: Folder, rules: WeightRules) -> Iterator[Shard]:
    """A fused tensor goes where its first part was. A shard that this leaves empty is still written."""
    homes: dict[str, list[OutputTensor]] = {name: [] for name in folder.shards}
    for output in outputs.values():
        homes[_describe_source(output.sources[0]).file].append(output)
    for name, own in homes.items():
        members = (
            (source, names.as_part(source.sources[0].key, rules.fuse)) for source in own if len(source.sources) > 1
        )
        fused = {
            source.key: {"order": member.fusion.order, "groups": source.groups} for source, member in members if member
        }
        tag = json.dumps({"format": FORMAT, "rules": rules.name, "fused": fused})
        yield Shard(name, tuple(own), {**(folder.shards[name].metadata or {}), TAG: tag})
