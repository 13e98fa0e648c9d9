"""Plan an export to a folder that transformers loads, by the manifest and, for new keys, by the rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fabric_compat.utils.types import Json
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights.files.folder import CONFIG, EMBEDDING, HEAD, INDEX, NAME_MAP, SINGLE, Folder, Index
from fabric_compat.weights.files.manifest import Manifest, Origin, SourceTensor
from fabric_compat.weights.files.tensors import DTYPES, TensorEntry, are_equal
from fabric_compat.weights.files.text import format_some
from fabric_compat.weights.planning import names
from fabric_compat.weights.planning.from_hf import check_fusable
from fabric_compat.weights.planning.fusion import count_groups, shapes_of_parts, spans
from fabric_compat.weights.planning.plan import ConversionPlan, OutputTensor, Shard, files_by_key, index_by_key
from fabric_compat.weights.planning.settings import Settings, parse_count, read_settings

_LAYERS = "num_hidden_layers"
UNTIED = "The head is no longer a copy of the embedding, so the export does not tie them."


def apply_changes(config: Mapping[str, object], changes: Json) -> Json:
    changed = {**config, **changes}
    if _LAYERS in changes and isinstance(changed.get("layer_types"), list):
        changed["layer_types"] = changed["layer_types"][: parse_count(changes[_LAYERS], f"{_LAYERS} in config_changes")]
    return changed


def make_blank_manifest(folder: Folder, rules: WeightRules) -> Manifest:
    """Return a manifest for weights that have the rules' layout but did not come from a conversion."""
    index = None if list(folder.shards) == [SINGLE] else Index(INDEX, None)
    return Manifest(rules, Settings(), {}, {name: {"format": "pt"} for name in folder.shards}, index, None)


def plan_export(
    folder: Folder, manifest: Manifest, tensors: Mapping[str, TensorEntry], changes: Json
) -> ConversionPlan:
    if changes and folder.config is None:
        raise ValueError(f"There is no {folder.path / CONFIG} for config_changes to change. Add the file.")
    config, warnings = apply_changes(folder.config or {}, changes), list(folder.warnings)
    settings = manifest.settings.over(read_settings(config if manifest.rules.fuse else {}, str(folder.path / CONFIG)))
    origins = {**manifest.origins, **_derive_origins(tensors, manifest, settings)}
    if _LAYERS in changes:
        count = parse_count(changes[_LAYERS], f"{_LAYERS} in config_changes")
        cut = names.find_keys_beyond_layers(count, {key: origin.parts[0].key for key, origin in origins.items()})
        origins = {key: origin for key, origin in origins.items() if key not in cut}
        if beyond := [key for key in tensors if key not in origins]:
            warnings.append(f"Left out, as beyond {_LAYERS}={count}: {format_some(beyond)}.")
    _check_weights_fit(origins, tensors, changes)
    expected = {*manifest.origins, *(manifest.tie or ())}
    if manifest.origins and (added := [key for key in origins if key not in expected]):
        warnings.append(f"transformers may ignore what the original model did not have: {format_some(added)}.")

    outputs = index_by_key(output for key, origin in origins.items() for output in _plan_outputs(tensors[key], origin))
    if HEAD in outputs and EMBEDDING in outputs and (manifest.tie or config.get("tie_word_embeddings")):
        if not are_equal(outputs[HEAD].sources[0], outputs[EMBEDDING].sources[0]):
            config["tie_word_embeddings"] = False
            warnings.append(UNTIED)
        elif manifest.tie:
            del outputs[HEAD]
    config.update({**_choose_config_dtype(origins, tensors, manifest, config), **changes})

    homes = {part.key: part.file for origin in origins.values() for part in origin.parts}
    shards = tuple(_plan_shards(outputs, homes, manifest))
    documents = dict(_plan_index(manifest, shards))
    if folder.config is not None and config != folder.config:
        documents[CONFIG] = config
    copies = tuple(companion for companion in folder.companions if companion.as_posix() not in documents)
    return ConversionPlan(folder.path, shards, copies, documents, None, tuple(warnings))


def _derive_origins(tensors: Mapping[str, TensorEntry], manifest: Manifest, settings: Settings) -> dict[str, Origin]:
    rename, origins = names.backwards(manifest.rules), {}
    for key, tensor in tensors.items():
        if key in manifest.origins:
            continue
        is_at_home = tensor.path is not None and tensor.path.name in manifest.metadata
        file = tensor.path.name if tensor.path and is_at_home else max(manifest.metadata)
        if (member := names.as_fused(key, manifest.rules.fuse)) is None:
            old = HEAD if manifest.tie and key == manifest.tie[0] else rename(key).key
            origins[key] = Origin(tensor.dtype, (SourceTensor(old, file, tensor.shape),))
            continue
        check_fusable(member, key)
        order, keys = member.fusion.order, replace(member, before=names.renamed_prefix(member, rename)).parts
        shapes = shapes_of_parts(order, len(keys), tensor.shape, settings, key)
        parts = tuple(SourceTensor(old, file, shape) for old, shape in zip(keys, shapes, strict=True))
        origins[key] = Origin(tensor.dtype, parts, count_groups(order, shapes, settings, key))
    return origins


def _check_weights_fit(origins: Mapping[str, Origin], tensors: Mapping[str, TensorEntry], changes: Json) -> None:
    """Raise if a weight is missing or misshapen, because transformers would fill the gap with random numbers."""
    if absent := [key for key in origins if key not in tensors]:
        raise ValueError(
            f"The weights lack {format_some(absent)}. Pass the full state_dict. "
            "For a model with only the first layers, "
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


def _plan_outputs(tensor: TensorEntry, origin: Origin) -> list[OutputTensor]:
    if len(origin.parts) == 1:
        return [OutputTensor(origin.parts[0].key, (tensor,))]
    places = spans([part.shape[0] for part in origin.parts], origin.groups)
    return [
        OutputTensor(part.key, (tensor,), origin.groups, span) for part, span in zip(origin.parts, places, strict=True)
    ]


def _choose_config_dtype(
    origins: Mapping[str, Origin], tensors: Mapping[str, TensorEntry], manifest: Manifest, config: Mapping[str, object]
) -> dict[str, str]:
    """Return the dtype for `config.json`. transformers loads in that dtype, which must not round the weights."""
    changed = {
        tensors[key].dtype
        for key, origin in origins.items()
        if not manifest.origins or tensors[key].dtype != origin.dtype
    }
    if not changed & {"F64", "F32", "BF16", "F16"}:
        return {}
    present = {tensors[key].dtype for key in origins}
    finest = next(dtype for dtype in ("F64", "F32", "BF16", "F16") if dtype in present)
    return {name: DTYPES[finest] for name in ("dtype", "torch_dtype") if name in config}


def _plan_shards(outputs: Mapping[str, OutputTensor], homes: Mapping[str, str], manifest: Manifest) -> Iterator[Shard]:
    own: dict[str, list[OutputTensor]] = {}
    for key, output in outputs.items():
        own.setdefault(homes[key], []).append(output)
    return (Shard(name, tuple(sources), manifest.metadata.get(name)) for name, sources in sorted(own.items()))


def _plan_index(manifest: Manifest, shards: tuple[Shard, ...]) -> Iterator[tuple[str, object]]:
    if manifest.index is None:
        return
    outputs = [output for shard in shards for output in shard.outputs]
    before = {(part.key, part.shape, origin.dtype) for origin in manifest.origins.values() for part in origin.parts}
    metadata = manifest.index.metadata
    if before != {(output.key, output.shape, output.dtype) for output in outputs}:
        metadata = {"total_size": sum(output.size for output in outputs)}
    # transformers fails on an index without metadata.
    yield (
        INDEX if manifest.index.name == NAME_MAP else manifest.index.name,
        {
            "metadata": metadata or {},
            "weight_map": files_by_key(shards),
        },
    )
