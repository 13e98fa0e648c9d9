"""Plan a load into a transformers model with the library's own mappings, which rename, stack and split tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from fabric_compat.strategies.shards import Window, make_full_window
from fabric_compat.weights.files.tensors import TensorEntry
from fabric_compat.weights.live.slices import CODES, ComputedTensor, ReadEntry, get_torch_dtype
from fabric_compat.weights.live.transformers_models import PreTrained, build_twin
from fabric_compat.weights.planning.plan import OutputTensor, index_by_key


def has_key_mappings() -> bool:
    """Return whether transformers changes keys when it loads, as it does from version 5 on."""
    return find_spec("transformers.conversion_mapping") is not None


@dataclass
class _Conversion:
    """The tensors that one of the library's converters turns into one or more others."""

    converter: PreTrained
    twin: PreTrained
    first_key: str
    # Each source, after the converter's pattern that it has matched.
    sources: list[tuple[str, TensorEntry]]

    def run(
        self, sources: Sequence[tuple[str, TensorEntry]], read: Callable[[TensorEntry], Tensor]
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, entry in sources:
            converter.add_tensor(self.first_key, entry.key, pattern, partial(read, entry))
        results = converter.convert(self.first_key, model=self.twin, config=self.twin.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def list_outputs(self) -> Iterator[OutputTensor]:
        entries = tuple(entry for _, entry in self.sources)
        try:
            results = self.run(self.sources, _make_empty)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"transformers cannot make {self.first_key} from {entries[0].key} and its like: {error}. Check that "
                "the checkpoint is complete, and belongs to this model."
            ) from error
        for key, empty in results.items():
            described = TensorEntry(key, CODES[str(empty.dtype)], tuple(empty.shape), empty.nbytes, entries[0].data)
            yield ComputedTensor(key, (described,), compute=partial(self.compute, key))

    def compute(self, key: str, read: ReadEntry, window: Window) -> Tensor:
        sources = self.sources
        if self._stacks_experts():  # Then only the experts in the window are read.
            patterns = dict.fromkeys(pattern for pattern, _ in sources)
            lists = ([source for source in sources if source[0] == pattern] for pattern in patterns)
            sources = [source for listed in lists for source in listed[window[0]]]
            window = (slice(None), *window[1:])
        return self.run(sources, lambda entry: read(entry, make_full_window(entry.shape)))[key][window]

    def _stacks_experts(self) -> bool:
        first, *rest = ((type(step).__name__, getattr(step, "dim", 0)) for step in self.converter.operations)
        return first == ("MergeModulelist", 0) and all(name == "Concatenate" and dim > 0 for name, dim in rest)


def _make_empty(entry: TensorEntry) -> Tensor:
    return torch.empty(entry.shape, dtype=get_torch_dtype(entry), device="meta")


def plan_for_transformers(
    model: PreTrained, tensors: Mapping[str, TensorEntry], wanted: Collection[str]
) -> dict[str, OutputTensor]:
    """Return the checkpoint's tensors under the keys, and in the shapes, that `from_pretrained` would give them."""
    twin = build_twin(model) if has_key_mappings() else None
    if twin is None:
        plain = (OutputTensor(_fit_prefix(key, model, wanted), (entry,)) for key, entry in tensors.items())
        return index_by_key(plain)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mappings = get_model_conversion_mapping(twin)
    renamings = [mapping for mapping in mappings if isinstance(mapping, loading.WeightRenaming)]
    converters = [mapping for mapping in mappings if isinstance(mapping, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    outputs: list[OutputTensor] = []
    conversions: dict[str, _Conversion] = {}
    for old in sorted(tensors, key=loading.dot_natural_key):
        renamed, pattern = loading.rename_source_key(old, renamings, converters)
        if (key := _fit_prefix(renamed, model, wanted)) not in wanted and old in wanted:
            key, pattern = old, None
        if pattern is None or key not in wanted:
            outputs.append(OutputTensor(key if key in wanted else old, (tensors[old],)))
        else:
            conversion = conversions.setdefault(key, _Conversion(by_pattern[pattern], twin, key, []))
            conversion.sources.append((pattern, tensors[old]))
    return index_by_key([*outputs, *(output for found in conversions.values() for output in found.list_outputs())])


def _fit_prefix(key: str, model: PreTrained, wanted: Collection[str]) -> str:
    """Add or remove the name under which a model with a head keeps its base model."""
    prefix = f"{model.base_model_prefix}."
    return next((fitted for fitted in (key, key.removeprefix(prefix), prefix + key) if fitted in wanted), key)


def is_ignored(key: str, patterns: Collection[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def list_ignored_patterns(model: PreTrained) -> tuple[list[str], list[str]]:
    """Return the patterns of the missing keys and of the unexpected ones that transformers passes over."""
    unexpected = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(^|\.)position_ids$"]
    return list(model._keys_to_ignore_on_load_missing or ()), unexpected


def is_only_for_pretraining(key: str) -> bool:
    """Return whether the weight stands in for masked inputs. Many published checkpoints leave it out."""
    return key.endswith(("masked_spec_embed", "mask_token"))


def is_of_head(key: str, model: PreTrained, all_keys: Collection[str]) -> bool:
    """Return whether a key of a model or a checkpoint belongs to a head or a pooler, and not to the base model."""
    prefix = f"{model.base_model_prefix}."
    has_head = any(other.startswith(prefix) for other in all_keys)
    return key.removeprefix(prefix).startswith("pooler.") or (has_head and not key.startswith(prefix))
