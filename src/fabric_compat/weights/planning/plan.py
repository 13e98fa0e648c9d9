"""All that will be written, worked out and checked before the first byte is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabric_compat.weights.files.manifest import Record
from fabric_compat.weights.files.tensors import Stored


@dataclass(frozen=True)
class Recipe:
    """One tensor of the result: a source as it is, several fused, or a `span` of rows from each group of one."""

    key: str
    sources: tuple[Stored, ...]
    groups: int = 1
    span: tuple[int, int] | None = None

    @property
    def dtype(self) -> str:
        return self.sources[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.sources[0].shape
        if self.span is not None:
            return ((self.span[1] - self.span[0]) * self.groups, *first[1:])
        return first and (sum(source.shape[0] for source in self.sources), *first[1:])

    @property
    def size(self) -> int:
        whole = sum(source.size for source in self.sources)
        return whole if self.span is None else whole * self.shape[0] // self.sources[0].shape[0]


@dataclass(frozen=True)
class Shard:
    name: str
    recipes: tuple[Recipe, ...]
    metadata: Mapping[str, str] | None

    @property
    def size(self) -> int:
        return sum(recipe.size for recipe in self.recipes)


@dataclass(frozen=True)
class Plan:
    source: Path
    shards: tuple[Shard, ...]
    copies: tuple[Path, ...]
    documents: Mapping[str, Any]
    # None for an export.
    record: Record | None
    warnings: tuple[str, ...]

    @property
    def recipes(self) -> list[Recipe]:
        return [recipe for shard in self.shards for recipe in shard.recipes]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def reads_only_files(self) -> bool:
        return all(source.path for recipe in self.recipes for source in recipe.sources)


def by_key(recipes: Iterable[Recipe]) -> dict[str, Recipe]:
    found: dict[str, Recipe] = {}
    for recipe in recipes:
        if (first := found.setdefault(recipe.key, recipe)) is not recipe:
            raise ValueError(
                f"Both {first.sources[0].key} and {recipe.sources[0].key} would become {recipe.key}. "
                "Give one of them another name in the rules, or remove it."
            )
    return found


def files_by_key(shards: Iterable[Shard]) -> dict[str, str]:
    return dict(sorted((recipe.key, shard.name) for shard in shards for recipe in shard.recipes))
