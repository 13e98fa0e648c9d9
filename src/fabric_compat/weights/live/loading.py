"""Load files straight into a model. Everything is checked before the first weight changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from fabric_compat.comm.all_ranks import require_all_ranks
from fabric_compat.diagnostics.warning import warn_on_rank_zero, warn_user
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights._schemes import resolve_rules
from fabric_compat.weights.files.folder import EMBEDDING, HEAD, Folder, read_folder
from fabric_compat.weights.files.hub import resolve_source
from fabric_compat.weights.files.manifest import Manifest, check_same_rules, read_manifest
from fabric_compat.weights.files.tensors import are_equal
from fabric_compat.weights.files.text import format_some, format_value
from fabric_compat.weights.live.peft_keys import check_adapters_ignore_weights, map_to_base_keys
from fabric_compat.weights.live.slices import SliceReader, get_torch_dtype
from fabric_compat.weights.live.targets import Target, fill, has_fsdp, list_targets, spans_ranks, unwrap
from fabric_compat.weights.live.transformers_keys import (
    is_ignored,
    is_of_head,
    is_only_for_pretraining,
    list_ignored_patterns,
    plan_for_transformers,
)
from fabric_compat.weights.live.transformers_models import PreTrained, find_transformers_model
from fabric_compat.weights.planning.from_hf import plan_conversion
from fabric_compat.weights.planning.names import changes_any, find_keys_beyond_layers
from fabric_compat.weights.planning.plan import OutputTensor, index_by_key
from fabric_compat.weights.planning.settings import Settings, parse_settings, read_settings

# Old checkpoints hold it, and models compute it.
_COMPUTED = ".rotary_emb.inv_freq"


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadPlan(NamedTuple):
    targets: dict[str, Target]
    # The source of each tensor of the model, under the first of the tensor's names.
    sources: dict[str, OutputTensor]
    keys: LoadedKeys


def load(model: Module, source: object, rules: object, config: object, strict: bool, layers: int | None) -> LoadedKeys:
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {format_value(model)}.")
    asked, given = None if rules is None else resolve_rules(rules), parse_settings(config)
    check_adapters_ignore_weights(model)
    folder = read_folder(resolve_source(source, "src"))
    if has_fsdp(model):
        _require_all_ranks()
    plan = plan_load(model, list_targets(model), folder, asked, given, strict=strict, layers=layers)
    if spans_ranks(model):
        _require_all_ranks()
    _copy(model, plan.targets, plan.sources)
    return plan.keys


def plan_load(
    model: Module,
    targets: dict[str, Target],
    folder: Folder,
    asked: WeightRules | None,
    given: Settings,
    *,
    strict: bool = True,
    layers: int | None = None,
    replaces_head: bool = False,
    reports_all: bool = False,
) -> LoadPlan:
    """Match the checkpoint with the model.

    With `replaces_head`, a head of another shape counts as a new one. With `reports_all`, the warning about a new head
    also names the weights that are missing without `strict`.
    """
    base_keys, manifest = map_to_base_keys(model, targets), read_manifest(folder.path)
    wanted = set(base_keys.values())
    outputs, pretrained = _plan_outputs(model, wanted, folder, manifest, asked, given)
    if layers is not None:
        outputs = _keep_first_layers(outputs, manifest, layers)
    found = {key: outputs[old] for key, old in base_keys.items() if old in outputs}
    if replaces_head:
        reshaped = [key for key, output in found.items() if output.shape != targets[key].shape]
        found = {key: found[key] for key in found if key not in reshaped or not is_of_head(key, pretrained, wanted)}
    sources = _match_targets(targets, found)
    keys = LoadedKeys(
        list(dict.fromkeys(old for key, old in base_keys.items() if targets[key].first_name not in sources)),
        [key for key in outputs if key not in wanted and not key.endswith(_COMPUTED)],
    )
    faults = keys
    if pretrained is not None:
        keys, faults = _excuse_keys(keys, pretrained, wanted, folder, replaces_head)
    if not sources or (strict and any(faults)):
        raise ValueError(_describe_mismatch(faults, folder, has_matches=bool(sources)))
    for warning in folder.warnings:
        warn_user(warning)
    if new := [key for key in keys.missing_keys if reports_all or key not in faults.missing_keys]:
        warn_on_rank_zero(f"{folder.path} has no values for {format_some(new)}. These weights are untrained.")
    return LoadPlan(targets, sources, keys)


def _plan_outputs(
    model: Module,
    wanted: Collection[str],
    folder: Folder,
    manifest: Manifest | None,
    asked: WeightRules | None,
    given: Settings,
) -> tuple[dict[str, OutputTensor], PreTrained | None]:
    """Return the checkpoint's tensors in the model's layout, and the transformers model if that has chosen it."""
    carried = None if asked or not hasattr(unwrap(model), "weight_rules") else resolve_rules(unwrap(model))
    if manifest is not None:
        _check_same_layout(manifest, asked, carried, given, folder)
        return _add_tied_head(_plan_unchanged(folder), manifest.tie, wanted), None
    if chosen := asked or (carried if carried and changes_any(folder.tensors, carried) else None):
        return _plan_converted(folder, chosen, given, wanted), None
    if given.known():
        raise ValueError(f"config has no effect, since the weights of {folder.path} load as they are. Pass rules too.")
    pretrained = find_transformers_model(model)
    outputs = (
        _plan_unchanged(folder) if pretrained is None else plan_for_transformers(pretrained, folder.tensors, wanted)
    )
    return _add_tied_head(outputs, (HEAD, EMBEDDING) if folder.omits_tied_head else None, wanted), pretrained


def _excuse_keys(
    keys: LoadedKeys, model: PreTrained, wanted: Collection[str], folder: Folder, replaces_head: bool
) -> tuple[LoadedKeys, LoadedKeys]:
    """Return the keys that transformers would report, and those of them that another head does not explain."""
    missing, unexpected = (
        [key for key in listed if not is_ignored(key, patterns)]
        for listed, patterns in zip(keys, list_ignored_patterns(model), strict=True)
    )
    saved_as = (folder.config or {}).get("architectures") or ()
    is_same_class = isinstance(saved_as, list) and any(cls.__name__ in saved_as for cls in type(model).__mro__)
    may_lack_head = replaces_head or not is_same_class
    return LoadedKeys(missing, unexpected), LoadedKeys(
        [
            key
            for key in missing
            if not (is_only_for_pretraining(key) or (may_lack_head and is_of_head(key, model, wanted)))
        ],
        [key for key in unexpected if not (is_only_for_pretraining(key) or is_of_head(key, model, folder.tensors))],
    )


def _require_all_ranks() -> None:
    require_all_ranks("`load_hf_weights`", because="each fills its own copy or part of the model", advice="")


def _plan_unchanged(folder: Folder) -> dict[str, OutputTensor]:
    return {key: OutputTensor(key, (tensor,)) for key, tensor in folder.tensors.items()}


def _plan_converted(
    folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str]
) -> dict[str, OutputTensor]:
    plan = plan_conversion(folder, rules, given, wanted)
    assert plan.manifest is not None
    outputs = {key: source for key, source in index_by_key(plan.outputs).items() if key in plan.manifest.origins}
    if differences := replace(given, qkv_concat=None).against(read_settings(folder.config, "config.json")):
        warn_user(f"config overrides the config.json of {folder.path} with {', '.join(differences)}.")
    return _add_tied_head(outputs, plan.manifest.tie, wanted)


def _add_tied_head(
    outputs: dict[str, OutputTensor], tie: tuple[str, str] | None, wanted: Collection[str]
) -> dict[str, OutputTensor]:
    """Give the embedding to a model's separate head, if the checkpoint ties the two."""
    return {tie[0]: outputs[tie[1]], **outputs} if tie and tie[0] in wanted and tie[1] in outputs else outputs


def _keep_first_layers(
    outputs: Mapping[str, OutputTensor], manifest: Manifest | None, count: int
) -> dict[str, OutputTensor]:
    origins = manifest.origins if manifest else {}
    hf_keys = {
        key: (origins[key].parts if key in origins else source.sources)[0].key for key, source in outputs.items()
    }
    cut = find_keys_beyond_layers(count, hf_keys)
    return {key: source for key, source in outputs.items() if key not in cut}


def _check_same_layout(
    manifest: Manifest, asked: WeightRules | None, carried: WeightRules | None, given: Settings, folder: Folder
) -> None:
    """Check the rules against the folder's. Fused tensors of two orders have equal names and shapes."""
    check_same_rules(manifest, asked or manifest.rules, folder.path)
    orders = {fusion.into: fusion.order for fusion in manifest.rules.fuse}
    for fusion in carried.fuse if carried else ():
        if orders.get(fusion.into, fusion.order) != fusion.order:
            raise ValueError(
                f"{folder.path} has {fusion.into} in the order {orders[fusion.into]!r}, but the model's weight_rules "
                f"need {fusion.order!r}. Convert again with the model's rules."
            )
    if differences := given.against(manifest.settings):
        raise ValueError(f"config has {', '.join(differences)}, unlike the conversion in {folder.path}. Convert again.")


def _match_targets(targets: Mapping[str, Target], outputs: Mapping[str, OutputTensor]) -> dict[str, OutputTensor]:
    """Return the source of each tensor of the model, under the first of the tensor's names."""
    sources: dict[str, OutputTensor] = {}
    for key, target in targets.items():
        if (output := outputs.get(key)) is None:
            continue
        if output.shape != target.shape:
            raise ValueError(
                f"{key} has the shape {list(target.shape)} in the model and {list(output.shape)} in the checkpoint. "
                "Build the model from the checkpoint's config.json. To replace a head, pass "
                "ignore_mismatched_sizes=True to `setup_pretrained`."
            )
        dtype = get_torch_dtype(output)
        # Casting the values of a quantised tensor, without its scales, gives other numbers.
        is_quantised = dtype.itemsize == 1 or not dtype.is_floating_point
        if dtype != target.dtype and (target.dtype.is_floating_point == is_quantised or dtype.is_complex):
            raise ValueError(f"{key} is {target.dtype} in the model and {dtype} in the checkpoint. Convert one first.")
        first = sources.setdefault(target.first_name, output)
        if first is not output and not all(map(are_equal, first.sources, output.sources)):
            raise ValueError(f"The model ties {key} to {first.key}, but they differ in the checkpoint. Untie them.")
    return sources


def _describe_mismatch(keys: LoadedKeys, folder: Folder, has_matches: bool) -> str:
    found = [
        f"{kind}: {format_some(names)}." for kind, names in zip(("Missing", "Unexpected"), keys, strict=True) if names
    ]
    advice = "Check the rules, or pass strict=False to load the rest." if has_matches else "Pass rules that fit both."
    if not keys.missing_keys:
        advice += " For a model with only the first layers, pass num_hidden_layers=N."
    return f"The weights in {folder.path} do not match the model, which is unchanged. {' '.join(found)} {advice}"


def _copy(model: Module, targets: Mapping[str, Target], sources: Mapping[str, OutputTensor]) -> None:
    def values_of(key: str) -> Tensor | None:
        has_part = key in sources and all(span.start < span.stop for span in targets[key].window)
        return reader.read(sources[key], targets[key].window) if has_part else None

    with SliceReader() as reader:
        fill(model, values_of)
