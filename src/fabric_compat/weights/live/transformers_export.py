"""Put a transformers model's weights into the layout in which the library saves them, and merge peft's adapters."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fabric_compat.strategies.shards import make_full_window
from fabric_compat.utils.types import Json
from fabric_compat.weights.files.folder import Folder, parse_path
from fabric_compat.weights.files.manifest import Manifest, Origin, SourceTensor
from fabric_compat.weights.files.tensors import TensorEntry, are_equal
from fabric_compat.weights.files.text import format_some
from fabric_compat.weights.live.slices import SliceReader
from fabric_compat.weights.live.transformers_keys import has_key_mappings
from fabric_compat.weights.live.transformers_models import PreTrained, build_aside, build_empty, import_library
from fabric_compat.weights.live.tuned import LiveBytes, make_entry
from fabric_compat.weights.planning.plan import OutputTensor
from fabric_compat.weights.planning.to_hf import UNTIED, apply_changes

# The entries of a config that only say where it came from, and how it was loaded.
_NOT_SETTINGS = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version")
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class SavedLayout(NamedTuple):
    tensors: dict[str, TensorEntry]
    # The keys and shapes that the tensors must have, and the file of each.
    manifest: Manifest
    changes: Json
    warnings: tuple[str, ...]


def convert_to_saved_layout(
    folder: Folder, unchanged: Manifest, tuned: Mapping[str, TensorEntry], changes: Json
) -> SavedLayout | None:
    """Return what `save_pretrained` would write, or `None` if `tuned` is no state of a class that transformers has."""
    try:
        if find_spec("transformers") is None or _make_config(folder, changes) is None:
            return None
    except Exception:  # The library cannot read this config, so it would not have built the model. Its errors vary.
        return None
    changes, tensors, warnings = _name_labels(changes), dict(tuned), []
    if not (twins := _find_fitting_models(folder, tuned, changes)):
        return None
    fitted = [_fit_labels(twin, folder, tuned, changes) for twin in twins]
    fitted = [(twin, own) for twin, own in fitted if _has_shapes_of(twin, tuned)] or fitted[:1]
    # A head for multiple choice is that of a classifier with one label, and much the rarer of the two.
    fitted.sort(key=lambda pair: type(pair[0]).__name__.endswith("MultipleChoice"))
    if fitted[0][1] != changes:
        warnings.append("The new head's labels get the names LABEL_0 and so on. Pass config_changes=model.config.")
    (twin, changes), saved_as = fitted[0], (folder.config or {}).get("architectures")
    if saved_as != [type(twin).__name__] and (saved_as or len(twins) > 1):
        changes = {"architectures": [type(twin).__name__], **changes}
    if len(fitted) > 1:
        warnings.append(
            f"The weights fit {format_some(type(other).__name__ for other, _ in fitted)}, so config.json names the "
            "first. To name another, pass config_changes={'architectures': [NAME]}."
        )
    expected = twin.state_dict(keep_vars=True)
    for source, *copies in _list_tied_keys(twin):
        tensors.setdefault(source, next(tuned[key] for key in (source, *copies) if key in tuned))
        for key in copies:
            if key in tuned and not are_equal(tuned[key], tensors[source]):
                changes, warnings = {"tie_word_embeddings": False, **changes}, [*warnings, UNTIED]
            elif key not in folder.tensors or key not in tuned:
                del expected[key]
                tensors.pop(key, None)
    for key in set(twin._keys_to_ignore_on_save or ()) - folder.tensors.keys():
        tensors.pop(key, None)
    expected = {key: value for key, value in expected.items() if key in tensors}
    if has_key_mappings() and _has_shapes_of(twin, tensors):
        expected, tensors = _revert(twin, expected), _revert_entries(twin, tensors)
    origins = dict(_list_origins(expected, tensors, unchanged, f"{twin.base_model_prefix}."))
    return SavedLayout(tensors, replace(unchanged, origins=origins, tie=None), changes, tuple(dict.fromkeys(warnings)))


def _name_labels(changes: Json) -> Json:
    """Replace `num_labels`, which `config.json` does not hold, by that many names."""
    if not isinstance(count := changes.get("num_labels"), int) or "id2label" in changes:
        return changes
    names = {str(index): f"LABEL_{index}" for index in range(count)}
    rest = {name: value for name, value in changes.items() if name != "num_labels"}
    return {**rest, "id2label": names, "label2id": {name: int(index) for index, name in names.items()}}


def _make_config(folder: Folder, changes: Json) -> PreTrained | None:
    from transformers import CONFIG_MAPPING

    if not isinstance(kind := (folder.config or {}).get("model_type"), str) or kind not in CONFIG_MAPPING:
        return None
    # The library reads the file itself, because it has its own spelling of values such as infinity.
    table, _ = CONFIG_MAPPING[kind].get_config_dict(folder.path)
    return CONFIG_MAPPING[kind].from_dict(apply_changes(table, copy.deepcopy(changes)))


def _find_fitting_models(folder: Folder, tuned: Mapping[str, TensorEntry], changes: Json) -> list[PreTrained]:
    """Return an empty model of the class that the config names, or else of each class with exactly these keys."""
    config: PreTrained = _make_config(folder, changes)
    modeling = type(config).__module__.replace(".configuration_", ".modeling_")
    members = vars(import_module(modeling)) if find_spec(modeling) else {}
    classes = {name: members[name] for name in members.get("__all__", ()) if not name.endswith("PreTrainedModel")}
    library = import_module("transformers")
    listed = (classes.pop(name, None) or getattr(library, name, None) for name in config.architectures or ())
    named = [model for cls in listed for model in _try_to_build(cls, config)]
    if named and not _list_absent_keys(named[0], tuned) and tuned.keys() <= named[0].state_dict().keys():
        return named[:1]
    others = () if "architectures" in changes else classes.values()
    models = (model for cls in others for model in _try_to_build(cls, config))
    exact = [
        model for model in models if not _list_absent_keys(model, tuned) and tuned.keys() <= model.state_dict().keys()
    ]
    if exact or not named or not (absent := _list_absent_keys(named[0], tuned)):
        return exact or named[:1]
    if len(named[0].state_dict().keys() & tuned.keys()) > len(folder.tensors.keys() & tuned.keys()) + 1:
        raise ValueError(
            f"The weights lack {format_some(absent)} of {type(named[0]).__name__}. Pass the full state_dict."
        )
    return []


def _try_to_build(model_class: PreTrained, config: PreTrained) -> Iterator[PreTrained]:
    """Yield an empty model, unless the class is none, or is a part that needs another config."""
    if hasattr(model_class, "from_pretrained"):
        with suppress(AttributeError, TypeError, ValueError, ImportError, AssertionError):
            yield build_empty(model_class, config)


def _list_tied_keys(model: PreTrained) -> list[list[str]]:
    """Return the keys of each tied tensor. The one that transformers saves comes first."""
    by_tensor: dict[int, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        by_tensor.setdefault(id(tensor), []).append(key)
    copies = getattr(model, "all_tied_weights_keys", ())
    return [sorted(keys, key=lambda key: key in copies) for keys in by_tensor.values() if len(keys) > 1]


def _list_absent_keys(model: PreTrained, tuned: Mapping[str, TensorEntry]) -> list[str]:
    covered = {key for keys in _list_tied_keys(model) if not tuned.keys().isdisjoint(keys) for key in keys}
    optional = model._keys_to_ignore_on_save or ()
    return [key for key in model.state_dict() if key not in tuned and key not in covered and key not in optional]


def _has_shapes_of(model: PreTrained, tuned: Mapping[str, TensorEntry]) -> bool:
    return all(tuned[key].shape == tensor.shape for key, tensor in model.state_dict().items() if key in tuned)


def _fit_labels(
    model: PreTrained, folder: Folder, tuned: Mapping[str, TensorEntry], changes: Json
) -> tuple[PreTrained, Json]:
    """Return the model and the changes to its config, with as many labels as the tuned head has."""
    for key, tensor in () if "id2label" in changes else model.state_dict().items():
        if key in tuned and tensor.shape[:1] == (model.config.num_labels,) != tuned[key].shape[:1]:
            changes = _name_labels({**changes, "num_labels": tuned[key].shape[0]})
            return build_empty(type(model), _make_config(folder, changes)), changes
    return model, changes


def list_config_changes(folder: Folder, config: PreTrained) -> Json:
    """Return the entries in which a model's config differs from that in the folder."""
    before, now = (
        json.loads(each.to_json_string(use_diff=False)) for each in (config.from_pretrained(folder.path), config)
    )
    return {name: value for name, value in now.items() if before.get(name) != value and name not in _NOT_SETTINGS}


def _revert(model: PreTrained, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    reverted: dict[str, Tensor] = revert_weight_conversion(model, dict(state))
    return reverted


def _revert_entries(model: PreTrained, entries: Mapping[str, TensorEntry]) -> dict[str, TensorEntry]:
    with SliceReader() as reader:

        def read(entry: TensorEntry) -> Tensor:
            if isinstance(entry.data, LiveBytes):
                return entry.data.tensor.detach()
            return reader.read(OutputTensor(entry.key, (entry,)), make_full_window(entry.shape))

        state = {key: read(entry) for key, entry in entries.items()}
    # A tensor that is only renamed is still read from where it lies.
    by_tensor = {id(tensor): entries[key] for key, tensor in state.items()}
    return {
        key: replace(by_tensor[id(tensor)], key=key) if id(tensor) in by_tensor else make_entry(key, tensor)
        for key, tensor in _revert(model, state).items()
    }


def _list_origins(
    expected: Mapping[str, Tensor], tensors: Mapping[str, TensorEntry], unchanged: Manifest, prefix: str
) -> Iterator[tuple[str, Origin]]:
    """Give each key the file and the dtype that it has in the source, with or without the base model's prefix."""
    known = {key.removeprefix(prefix): origin for key, origin in unchanged.origins.items()}
    for key, tensor in expected.items():
        origin = known.get(key.removeprefix(prefix))
        file = max(unchanged.metadata) if origin is None else origin.parts[0].file
        dtype = tensors[key].dtype if origin is None else origin.dtype
        yield key, Origin(dtype, (SourceTensor(key, file, tuple(tensor.shape)),))


def merge_adapter(folder: Folder, adapter: object, changes: Json) -> tuple[dict[str, Tensor], Json]:
    """Return the weights of `folder` with a saved adapter merged into them, and the changes for their config."""
    transformers, peft = (import_library(name, "Merging an adapter") for name in ("transformers", "peft"))
    if not ((path := parse_path(adapter, "adapter")) / "adapter_config.json").is_file():
        raise ValueError(
            f"{path} has no adapter_config.json. Pass the folder that the peft model's `save_pretrained` wrote."
        )
    settings, changes = peft.PeftConfig.from_pretrained(str(path)), _name_labels(changes)
    if settings.is_prompt_learning:
        raise ValueError(f"{path} holds a learned prompt, which is no change to the weights and cannot be merged.")
    if (config := _make_config(folder, changes)) is None:
        raise ValueError(f"transformers has no model for {folder.path}. Pass the folder that the adapter started from.")
    trained_as = _AUTO_CLASSES.get(settings.task_type) or (settings.auto_mapping or {}).get("base_model_class", "")
    names = [
        *changes.get("architectures", ()),
        trained_as.removeprefix("FSDP"),
        *(config.architectures or ()),
        "AutoModel",
    ]
    model_class = next(getattr(transformers, name) for name in names if hasattr(transformers, name))
    with build_aside():
        # In a coarser dtype, much of a small change would be lost to rounding.
        dtype = changes.get("dtype", torch.float32)
        base = model_class.from_pretrained(folder.path, config=config, dtype=dtype, ignore_mismatched_sizes=True)
        settings.base_model_name_or_path = None  # peft warns if that is another name for the same folder.
        model = peft.get_peft_model(base, settings)
        _load_adapter(model, path)
        merged = model.merge_and_unload()
    return merged.state_dict(), {"architectures": [type(merged).__name__], **changes}


def _load_adapter(model: PreTrained, path: Path) -> None:
    advice = "Pass the folder that it started from, and for a new head config_changes={'num_labels': N}."
    try:
        keys = model.load_adapter(str(path), "default", torch_device="cpu")
    except RuntimeError as error:
        raise ValueError(f"The adapter in {path} does not fit the model: {error} {advice}") from error
    if odd := [*keys.missing_keys, *keys.unexpected_keys]:
        raise ValueError(f"The adapter in {path} does not fit the model, at {format_some(odd)}. {advice}")
