"""Loading files straight into a model. Everything is checked before the first weight changes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from fabric_compat.comm.rank_monitor import require_all_ranks
from fabric_compat.weights._rules import WeightRules
from fabric_compat.weights._schemes import rules_of
from fabric_compat.weights.files.folder import EMBEDDING, HEAD, Folder, read_folder
from fabric_compat.weights.files.hub import source_folder
from fabric_compat.weights.files.manifest import Record, read_record, refuse_other_rules
from fabric_compat.weights.files.tensors import are_equal
from fabric_compat.weights.files.text import shown, some_of
from fabric_compat.weights.live.slices import SliceReader, dtype_of
from fabric_compat.weights.live.targets import Target, bare, fill, has_fsdp, outline, spans_ranks
from fabric_compat.weights.planning.from_hf import plan_conversion
from fabric_compat.weights.planning.names import beyond_layers, changes_any
from fabric_compat.weights.planning.plan import Recipe, by_key
from fabric_compat.weights.planning.settings import Settings, from_argument, from_config_file

# Old checkpoints hold it, and models compute it.
_COMPUTED = ".rotary_emb.inv_freq"


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load(model: Module, source: object, rules: object, config: object, strict: bool, layers: int | None) -> LoadedKeys:
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {shown(model)}.")
    asked, given = None if rules is None else rules_of(rules), from_argument(config)
    carried = None if asked or not hasattr(bare(model), "weight_rules") else rules_of(bare(model))
    folder = read_folder(source_folder(source, "src"))
    record = read_record(folder.path)
    if has_fsdp(model):
        _meet_the_other_ranks()
    targets = outline(model)
    if record is not None:
        _refuse_other_layout(record, asked, carried, given, folder)
        recipes = _with_head(_as_they_are(folder), record.tie, targets)
    elif chosen := asked or (carried if carried and changes_any(folder.tensors, carried) else None):
        recipes = _converted(folder, chosen, given, targets)
    elif given.known():
        raise ValueError(f"config has no effect, since the weights of {folder.path} load as they are. Pass rules too.")
    else:
        recipes = _with_head(_as_they_are(folder), (HEAD, EMBEDDING) if folder.omits_tied_head else None, targets)
    if layers is not None:
        recipes = _first_layers(recipes, record, layers)
    sources = _sources(targets, recipes)
    keys = LoadedKeys(
        [key for key, target in targets.items() if target.first_name not in sources],
        [key for key in recipes if key not in targets and not key.endswith(_COMPUTED)],
    )
    if not sources or (strict and any(keys)):
        raise ValueError(_mismatch(keys, folder, has_matches=bool(sources)))
    for warning in folder.warnings:
        warnings.warn(warning, stacklevel=3)
    if spans_ranks(model):
        _meet_the_other_ranks()
    _copy(model, targets, sources)
    return keys


def _meet_the_other_ranks() -> None:
    require_all_ranks("`load_hf_weights`", because="each fills its own copy or part of the model", advice="")


def _as_they_are(folder: Folder) -> dict[str, Recipe]:
    return {key: Recipe(key, (tensor,)) for key, tensor in folder.tensors.items()}


def _converted(folder: Folder, rules: WeightRules, given: Settings, wanted: Collection[str]) -> dict[str, Recipe]:
    plan = plan_conversion(folder, rules, given, wanted)
    assert plan.record is not None
    recipes = {key: source for key, source in by_key(plan.recipes).items() if key in plan.record.origins}
    if differences := replace(given, qkv_concat=None).against(from_config_file(folder.config, "config.json")):
        warnings.warn(f"config overrides the config.json of {folder.path} with {', '.join(differences)}.", stacklevel=4)
    return _with_head(recipes, plan.record.tie, wanted)


def _with_head(recipes: dict[str, Recipe], tie: tuple[str, str] | None, wanted: Collection[str]) -> dict[str, Recipe]:
    """A model with a head of its own gets the embedding there, where the checkpoint ties the two."""
    return {tie[0]: recipes[tie[1]], **recipes} if tie and tie[0] in wanted and tie[1] in recipes else recipes


def _first_layers(recipes: Mapping[str, Recipe], record: Record | None, count: int) -> dict[str, Recipe]:
    origins = record.origins if record else {}
    hf_keys = {
        key: (origins[key].parts if key in origins else source.sources)[0].key for key, source in recipes.items()
    }
    cut = beyond_layers(count, hf_keys)
    return {key: source for key, source in recipes.items() if key not in cut}


def _refuse_other_layout(
    record: Record, asked: WeightRules | None, carried: WeightRules | None, given: Settings, folder: Folder
) -> None:
    """Fused tensors of two orders have the same names and shapes, so nothing else would show the mistake."""
    refuse_other_rules(record, asked or record.rules, folder.path)
    orders = {fusion.into: fusion.order for fusion in record.rules.fuse}
    for fusion in carried.fuse if carried else ():
        if orders.get(fusion.into, fusion.order) != fusion.order:
            raise ValueError(
                f"{folder.path} has {fusion.into} in the order {orders[fusion.into]!r}, but the model's weight_rules "
                f"need {fusion.order!r}. Convert again with the model's rules."
            )
    if differences := given.against(record.settings):
        raise ValueError(f"config has {', '.join(differences)}, unlike the conversion in {folder.path}. Convert again.")


def _sources(targets: Mapping[str, Target], recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """What fills each tensor of the model, under the first of its names."""
    sources: dict[str, Recipe] = {}
    for key, target in targets.items():
        if (recipe := recipes.get(key)) is None:
            continue
        if recipe.shape != target.shape:
            raise ValueError(
                f"{key} has the shape {list(target.shape)} in the model and {list(recipe.shape)} in the checkpoint. "
                "Build the model from the checkpoint's config.json."
            )
        dtype = dtype_of(recipe)
        # Casting the values of a quantised tensor, without its scales, gives other numbers.
        is_quantised = dtype.itemsize == 1 or not dtype.is_floating_point
        if dtype != target.dtype and (target.dtype.is_floating_point == is_quantised or dtype.is_complex):
            raise ValueError(f"{key} is {target.dtype} in the model and {dtype} in the checkpoint. Convert one first.")
        first = sources.setdefault(target.first_name, recipe)
        if first is not recipe and not all(map(are_equal, first.sources, recipe.sources)):
            raise ValueError(f"The model ties {key} to {first.key}, but they differ in the checkpoint. Untie them.")
    return sources


def _mismatch(keys: LoadedKeys, folder: Folder, has_matches: bool) -> str:
    found = [f"{kind}: {some_of(names)}." for kind, names in zip(("Missing", "Unexpected"), keys, strict=True) if names]
    advice = "Check the rules, or pass strict=False to load the rest." if has_matches else "Pass rules that fit both."
    if not keys.missing_keys:
        advice += " For a model with only the first layers, pass num_hidden_layers=N."
    return f"The weights in {folder.path} do not match the model, which is unchanged. {' '.join(found)} {advice}"


def _copy(model: Module, targets: Mapping[str, Target], sources: Mapping[str, Recipe]) -> None:
    def values_of(key: str) -> Tensor | None:
        window = targets[key].window if key in sources else None
        is_empty = window is None or any(span.start == span.stop for span in window)
        return None if window is None or is_empty else reader.read(sources[key], window)

    with SliceReader() as reader:
        fill(model, values_of)
