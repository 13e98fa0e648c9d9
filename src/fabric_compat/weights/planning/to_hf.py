"""From the rules' layout back to a folder that transformers loads: by the record, and by the rules for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights.files.folder import CONFIG, EMBEDDING, HEAD, INDEX, NAME_MAP, SINGLE, Folder, Index
from fabric_compat.weights.files.manifest import Origin, Part, Record
from fabric_compat.weights.files.tensors import DTYPES, Stored, are_equal
from fabric_compat.weights.files.text import some_of
from fabric_compat.weights.planning import names
from fabric_compat.weights.planning.from_hf import refuse_unless_rows
from fabric_compat.weights.planning.fusion import groups_for, shapes_of_parts, spans
from fabric_compat.weights.planning.plan import Plan, Recipe, Shard, by_key, files_by_key
from fabric_compat.weights.planning.settings import Settings, count_of, from_config_file

_LAYERS = "num_hidden_layers"


def blank_record(folder: Folder, rules: WeightRules) -> Record:
    """For weights in the rules' layout that did not come from a conversion."""
    index = None if list(folder.shards) == [SINGLE] else Index(INDEX, None)
    return Record(rules, Settings(), {}, {name: {"format": "pt"} for name in folder.shards}, index, None)


def plan_export(folder: Folder, record: Record, tensors: Mapping[str, Stored], changes: Mapping[str, Any]) -> Plan:
    if changes and folder.config is None:
        raise ValueError(f"There is no {folder.path / CONFIG} for config_changes to change. Add the file.")
    config, warnings = {**(folder.config or {}), **changes}, list(folder.warnings)
    settings = record.settings.over(from_config_file(config, str(folder.path / CONFIG)))
    origins = {**record.origins, **_derived(tensors, record, settings)}
    if _LAYERS in changes:
        count = count_of(changes[_LAYERS], f"{_LAYERS} in config_changes")
        cut = names.beyond_layers(count, {key: origin.parts[0].key for key, origin in origins.items()})
        origins = {key: origin for key, origin in origins.items() if key not in cut}
        if isinstance(config.get("layer_types"), list):
            config["layer_types"] = config["layer_types"][:count]
        if beyond := [key for key in tensors if key not in origins]:
            warnings.append(f"Left out, as beyond {_LAYERS}={count}: {some_of(beyond)}.")
    _refuse_misfits(origins, tensors, changes)
    expected = {*record.origins, *(record.tie or ())}
    if record.origins and (added := [key for key in origins if key not in expected]):
        warnings.append(f"transformers may ignore what the original model did not have: {some_of(added)}.")

    recipes = by_key(recipe for key, origin in origins.items() for recipe in _recipes(tensors[key], origin))
    if HEAD in recipes and EMBEDDING in recipes and (record.tie or config.get("tie_word_embeddings")):
        if not are_equal(recipes[HEAD].sources[0], recipes[EMBEDDING].sources[0]):
            config["tie_word_embeddings"] = False
            warnings.append("The head is no longer a copy of the embedding, so the export does not tie them.")
        elif record.tie:
            del recipes[HEAD]
    config.update({**_new_dtype(origins, tensors, record, config), **changes})

    homes = {part.key: part.file for origin in origins.values() for part in origin.parts}
    shards = tuple(_shards(recipes, homes, record))
    documents = dict(_index(record, shards))
    if folder.config is not None and config != folder.config:
        documents[CONFIG] = config
    copies = tuple(companion for companion in folder.companions if companion.name not in documents)
    return Plan(folder.path, shards, copies, documents, None, tuple(warnings))


def _derived(tensors: Mapping[str, Stored], record: Record, settings: Settings) -> dict[str, Origin]:
    rename, origins = names.backwards(record.rules), {}
    for key, tensor in tensors.items():
        if key in record.origins:
            continue
        is_at_home = tensor.path is not None and tensor.path.name in record.metadata
        file = tensor.path.name if tensor.path and is_at_home else max(record.metadata)
        if (member := names.as_fused(key, record.rules.fuse)) is None:
            old = HEAD if record.tie and key == record.tie[0] else rename(key).key
            origins[key] = Origin(tensor.dtype, (Part(old, file, tensor.shape),))
            continue
        refuse_unless_rows(member, key)
        order, keys = member.fusion.order, replace(member, before=names.renamed_prefix(member, rename)).parts
        shapes = shapes_of_parts(order, len(keys), tensor.shape, settings, key)
        parts = tuple(Part(old, file, shape) for old, shape in zip(keys, shapes, strict=True))
        origins[key] = Origin(tensor.dtype, parts, groups_for(order, shapes, settings, key))
    return origins


def _refuse_misfits(origins: Mapping[str, Origin], tensors: Mapping[str, Stored], changes: Mapping[str, Any]) -> None:
    """transformers would fill a gap with random numbers."""
    if absent := [key for key in origins if key not in tensors]:
        raise ValueError(
            f"The weights lack {some_of(absent)}. Pass the whole state_dict. For a model with only the first layers, "
            f"pass config_changes={{{_LAYERS!r}: N}}."
        )
    for key, origin in origins.items():
        expected = origin.shape
        if "vocab_size" in changes and origin.parts[0].key in (HEAD, EMBEDDING):
            expected = (changes["vocab_size"], *expected[1:])
        if tensors[key].shape != expected:
            raise ValueError(
                f"{key} has the shape {list(tensors[key].shape)}, not {list(expected)}. Pass whole weights, not one "
                "rank's shards. After resizing the vocabulary, pass config_changes={'vocab_size': N}."
            )


def _recipes(tensor: Stored, origin: Origin) -> list[Recipe]:
    if len(origin.parts) == 1:
        return [Recipe(origin.parts[0].key, (tensor,))]
    places = spans([part.shape[0] for part in origin.parts], origin.groups)
    return [Recipe(part.key, (tensor,), origin.groups, span) for part, span in zip(origin.parts, places, strict=True)]


def _new_dtype(
    origins: Mapping[str, Origin], tensors: Mapping[str, Stored], record: Record, config: Mapping[str, Any]
) -> dict[str, str]:
    """transformers loads in the dtype that config.json names, which would round a finer result of training."""
    changed = {
        tensors[key].dtype
        for key, origin in origins.items()
        if not record.origins or tensors[key].dtype != origin.dtype
    }
    if not changed & {"F64", "F32", "BF16", "F16"}:
        return {}
    present = {tensors[key].dtype for key in origins}
    finest = next(dtype for dtype in ("F64", "F32", "BF16", "F16") if dtype in present)
    return {name: DTYPES[finest] for name in ("dtype", "torch_dtype") if name in config}


def _shards(recipes: Mapping[str, Recipe], homes: Mapping[str, str], record: Record) -> Iterator[Shard]:
    own: dict[str, list[Recipe]] = {}
    for key, recipe in recipes.items():
        own.setdefault(homes[key], []).append(recipe)
    return (Shard(name, tuple(sources), record.metadata.get(name)) for name, sources in sorted(own.items()))


def _index(record: Record, shards: tuple[Shard, ...]) -> Iterator[tuple[str, Any]]:
    if record.index is None:
        return
    recipes = [recipe for shard in shards for recipe in shard.recipes]
    before = {(part.key, part.shape, origin.dtype) for origin in record.origins.values() for part in origin.parts}
    metadata = record.index.metadata
    if before != {(recipe.key, recipe.shape, recipe.dtype) for recipe in recipes}:
        metadata = {"total_size": sum(recipe.size for recipe in recipes)}
    # transformers fails on an index without metadata.
    yield (
        INDEX if record.index.name == NAME_MAP else record.index.name,
        {
            "metadata": metadata or {},
            "weight_map": files_by_key(shards),
        },
    )
