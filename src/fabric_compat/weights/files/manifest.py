"""The manifest in each folder that we write. It lists the files and, after a conversion, all that an export needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fabric_compat.utils.types import Json
from fabric_compat.weights._rules import WeightRules, parse_rules, rules_to_json
from fabric_compat.weights.files.folder import MANIFEST, Index, file_name
from fabric_compat.weights.files.text import format_value, read_json
from fabric_compat.weights.planning.settings import Settings, parse_count

FORMAT = 1
CONVERSION, EXPORT = "conversion", "export"
# The entry in a converted shard's metadata that gives the order of each fused tensor.
TAG = "fabric_compat"


@dataclass(frozen=True)
class SourceTensor:
    key: str
    file: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """The Hugging Face tensors behind one converted tensor."""

    dtype: str
    parts: tuple[SourceTensor, ...]
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0].shape
        return first and (sum(part.shape[0] for part in self.parts), *first[1:])


@dataclass(frozen=True)
class Manifest:
    rules: WeightRules
    settings: Settings
    origins: Mapping[str, Origin]
    metadata: Mapping[str, Mapping[str, str] | None]
    index: Index | None
    # The converted keys of the head and the embedding, if the source left out the one as a copy of the other.
    tie: tuple[str, str] | None


def manifest_to_json(manifest: Manifest | None, files: list[str]) -> dict[str, object]:
    table = {"format": FORMAT, "kind": CONVERSION if manifest else EXPORT, "files": sorted(files)}
    if manifest is None:
        return table
    settings, index = manifest.settings, manifest.index
    return {
        **table,
        "rules": rules_to_json(manifest.rules),
        "settings": {
            "num_heads": settings.num_heads,
            "n_kv_heads": settings.n_kv_heads,
            "hidden_size": settings.hidden_size,
            "head_dim": settings.head_dim,
            "qkv_concat": settings.qkv_concat,
        },
        "origins": {key: _origin_to_json(origin) for key, origin in manifest.origins.items()},
        "metadata": manifest.metadata,
        "index": index and {"name": index.name, "metadata": index.metadata},
        "tie": manifest.tie,
    }


def _origin_to_json(origin: Origin) -> dict[str, object]:
    parts = [{"key": part.key, "file": part.file, "shape": part.shape} for part in origin.parts]
    return {"dtype": origin.dtype, "parts": parts, "groups": origin.groups}


def read_table(folder: Path) -> Json | None:
    if not (path := folder / MANIFEST).exists():
        return None
    table = read_json(path)
    if table.get("format") != FORMAT:
        raise ValueError(
            f"{path} is in format {format_value(table.get('format'))}, not {FORMAT}. Upgrade fabric-compat."
        )
    if table.get("kind") not in (CONVERSION, EXPORT) or not isinstance(table.get("files"), list):
        raise _make_damage_error(path)
    return table


def read_manifest(folder: Path) -> Manifest | None:
    table, path = read_table(folder), folder / MANIFEST
    if table is None or table["kind"] != CONVERSION:
        return None
    try:
        index, tie = table["index"], table["tie"]
        return Manifest(
            parse_rules(table["rules"]),
            Settings(**table["settings"]),
            {key: _parse_origin(origin, path) for key, origin in table["origins"].items()},
            {name: metadata and dict(metadata) for name, metadata in table["metadata"].items()},
            index and Index(file_name(index["name"], path, ".json"), index["metadata"]),
            tie and (tie[0], tie[1]),
        )
    except (LookupError, TypeError, AttributeError):
        raise _make_damage_error(path) from None


def _parse_origin(table: Json, path: Path) -> Origin:
    parts = tuple(
        SourceTensor(part["key"], file_name(part["file"], path), tuple(part["shape"])) for part in table["parts"]
    )
    groups = parse_count(table["groups"], f"groups in {path}")
    if not parts or (len(parts) > 1 and any(part.shape[0] % groups for part in parts)):
        raise _make_damage_error(path)
    return Origin(table["dtype"], parts, groups)


def _make_damage_error(path: Path) -> ValueError:
    return ValueError(f"{path} is damaged. Convert the Hugging Face folder again, into a new folder.")


def check_same_rules(manifest: Manifest, rules: WeightRules, folder: Path) -> None:
    if rules != manifest.rules:
        raise ValueError(
            f"{folder} was converted with other rules ({manifest.rules.name}) than these ({rules.name}). "
            "Leave the rules out, since the folder has recorded its own, or convert again."
        )
