"""From Hugging Face's layout to the rules' layout. Nothing here reads a weight or writes a file."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fabric_compat.weights._rules import Fusion, WeightRules
from fabric_compat.weights.files.folder import CONFIG, EMBEDDING, HEAD, NAME_MAP, Folder
from fabric_compat.weights.files.manifest import FORMAT, TAG, Origin, Part, Record
from fabric_compat.weights.files.tensors import Stored
from fabric_compat.weights.files.text import some_of
from fabric_compat.weights.planning import names
from fabric_compat.weights.planning.fusion import groups_for
from fabric_compat.weights.planning.plan import Plan, Recipe, Shard, by_key, files_by_key
from fabric_compat.weights.planning.settings import Settings, from_config_file


def plan_conversion(folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str] = ()) -> Plan:
    """Unless `qkv_concat` says, an optional fusion happens if one of the `wanted` keys is its result."""
    if not names.changes_any(folder.tensors, rules):
        raise ValueError(
            f"{folder.path} holds no Hugging Face weights that the rules ({rules.name}) would change. "
            f"Its keys are {some_of(folder.tensors) or 'none'}. Check the folder and the rules."
        )
    return _planned(folder, rules, given, wanted)


def plan_unchanged(folder: Folder) -> Plan:
    """For a model that has Hugging Face's own keys. Rules cannot be empty, so these rename a key to itself."""
    return _planned(folder, WeightRules({HEAD: HEAD}, name="unchanged"), Settings(), ())


def _planned(folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str]) -> Plan:
    in_file = from_config_file(folder.config, str(folder.path / CONFIG))
    settings = given.over(in_file)
    fusions = _chosen(rules, settings.qkv_concat, wanted)
    rename = names.forwards(rules)
    recipes = by_key(_recipes(folder.tensors, rename, fusions, settings))
    tie = (rename(HEAD).key, rename(EMBEDDING).key) if folder.omits_tied_head else None
    tie = None if tie is None or tie[0] in recipes else tie
    record = Record(
        rules,
        replace(settings, qkv_concat=bool(fusions)),
        {
            key: Origin(source.dtype, tuple(map(_part, source.sources)), source.groups)
            for key, source in recipes.items()
        },
        {name: header.metadata for name, header in folder.shards.items()},
        folder.index,
        tie,
    )
    if tie and rules.write_tied_head:
        recipes[tie[0]] = Recipe(tie[0], (folder.tensors[EMBEDDING],))
    shards = tuple(_shards(recipes, folder, rules))
    warnings = list(folder.warnings)
    if unknown := [key for key in folder.tensors if not (rename(key).is_known or names.as_part(key, fusions))]:
        warnings.append(f"The rules ({rules.name}) do not know {some_of(unknown)}. They pass through.")
    if fusions and (differences := replace(given, qkv_concat=None).against(in_file)):
        warnings.append(f"config overrides {folder.path / CONFIG} with {', '.join(differences)}.")
    documents = {NAME_MAP: files_by_key(shards)} if folder.index else {}
    return Plan(folder.path, shards, folder.companions, documents, record, tuple(warnings))


def _chosen(rules: WeightRules, qkv_concat: bool | None, wanted: Collection[str]) -> list[Fusion]:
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


def _recipes(
    tensors: Mapping[str, Stored], rename: names.Renamer, fusions: Sequence[Fusion], settings: Settings
) -> Iterator[Recipe]:
    members = {key: names.as_part(key, fusions) for key in tensors}
    yield from (Recipe(rename(key).key, (tensors[key],)) for key, member in members.items() if member is None)
    for member in dict.fromkeys(filter(None, members.values())):
        key = names.renamed_prefix(member, rename) + member.fusion.into + member.after
        refuse_unless_rows(member, key)
        if absent := [part for part in member.parts if part not in tensors]:
            raise ValueError(
                f"Cannot fuse {key}: the checkpoint has {some_of(part for part in member.parts if part in tensors)} "
                f"but not {some_of(absent)}. Add the shard that holds the rest, or convert without fusing."
            )
        parts = tuple(tensors[part] for part in member.parts)
        if len({part.dtype for part in parts}) > 1:
            dtypes = ", ".join(part.dtype for part in parts)
            raise ValueError(f"Cannot fuse {key} from parts of the dtypes {dtypes}. Save them in one dtype.")
        yield Recipe(key, parts, groups_for(member.fusion.order, [part.shape for part in parts], settings, key))


def refuse_unless_rows(member: names.Member, key: str) -> None:
    """The rows of packed weights, scales and adapters are not output features, so any order would be wrong."""
    if member.after not in ("", ".weight", ".bias"):
        raise ValueError(
            f"Only a weight and a bias can be fused or split, and {key} is neither. "
            "Dequantise the model or merge its adapters first."
        )


def _part(tensor: Stored) -> Part:
    assert tensor.path is not None
    return Part(tensor.key, tensor.path.name, tensor.shape)


def _shards(recipes: Mapping[str, Recipe], folder: Folder, rules: WeightRules) -> Iterator[Shard]:
    """A fused tensor goes where its first part was. A shard that this leaves empty is still written."""
    homes: dict[str, list[Recipe]] = {name: [] for name in folder.shards}
    for recipe in recipes.values():
        homes[_part(recipe.sources[0]).file].append(recipe)
    for name, own in homes.items():
        members = (
            (source, names.as_part(source.sources[0].key, rules.fuse)) for source in own if len(source.sources) > 1
        )
        fused = {
            source.key: {"order": member.fusion.order, "groups": source.groups} for source, member in members if member
        }
        tag = json.dumps({"format": FORMAT, "rules": rules.name, "fused": fused})
        yield Shard(name, tuple(own), {**(folder.shards[name].metadata or {}), TAG: tag})
