"""The plan of everything that will be written. It is complete and checked before the first byte is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.weights.files.manifest import Manifest
from fabric_compat.weights.files.tensors import TensorEntry


@dataclass(frozen=True)
class OutputTensor:
    """One output tensor: a copy of one source, several sources fused, or a `span` of rows of a fused source."""

    key: str
    sources: tuple[TensorEntry, ...]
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
    outputs: tuple[OutputTensor, ...]
    metadata: Mapping[str, str] | None

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)


@dataclass(frozen=True)
class ConversionPlan:
    source: Path
    shards: tuple[Shard, ...]
    # The files that are copied, relative to the source.
    copies: tuple[Path, ...]
    documents: Mapping[str, object]
    # None for an export.
    manifest: Manifest | None
    warnings: tuple[str, ...]

    @property
    def outputs(self) -> list[OutputTensor]:
        return [output for shard in self.shards for output in shard.outputs]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def reads_only_files(self) -> bool:
        return all(source.path for output in self.outputs for source in output.sources)


def index_by_key(outputs: Iterable[OutputTensor]) -> dict[str, OutputTensor]:
    found: dict[str, OutputTensor] = {}
    for output in outputs:
        if (first := found.setdefault(output.key, output)) is not output:
            raise ValueError(
                f"Both {first.sources[0].key} and {output.sources[0].key} would become {output.key}. "
                "Give one of them another name in the rules, or remove it."
            )
    return found


def files_by_key(shards: Iterable[Shard]) -> dict[str, str]:
    return dict(sorted((output.key, shard.name) for shard in shards for output in shard.outputs))
