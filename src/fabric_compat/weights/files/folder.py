"""Read what a folder of weights holds from its index and its headers."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from fabric_compat.weights.files.tensors import Header, TensorEntry, read_header
from fabric_compat.weights.files.text import format_some, format_value, normalize_keys, read_json

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
NAME_MAP = "param_name_map.json"
CONFIG = "config.json"
MANIFEST = "fabric-compat-weights.json"
# The subfolder with a tokenizer's other chat templates, such as that for tools.
TEMPLATES = "additional_chat_templates"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# What travels with the weights: settings, the tokenizer, the model's own code and its licence.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*")


@dataclass(frozen=True)
class Index:
    name: str
    metadata: object


@dataclass(frozen=True)
class Folder:
    path: Path
    shards: Mapping[str, Header]
    tensors: Mapping[str, TensorEntry]
    index: Index | None
    config: Mapping[str, object] | None
    # Relative to the folder.
    companions: tuple[Path, ...]
    warnings: tuple[str, ...]

    @property
    def omits_tied_head(self) -> bool:
        """Whether the head is left out as a copy of the embedding.

        `config.json` omits the setting if it is the default.
        """
        is_tied = self.config is not None and normalize_keys(self.config).get("tie_word_embeddings", True) is True
        return is_tied and EMBEDDING in self.tensors and HEAD not in self.tensors


def parse_path(value: object, argument: str) -> Path:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text:
        raise ValueError(f"{argument} must be the path of a folder, not {format_value(value)}.")
    if "://" in text:
        raise ValueError(f"{argument} is the URL {text}. Use a folder on this machine, or mount the storage.")
    return Path(text).expanduser()


def _list_files(folder: Path) -> list[str]:
    """List the files that are not hidden. Broken links count, so that a missing shard is noticed."""
    try:
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())
    except OSError as error:
        raise ValueError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def list_weight_files(folder: Path) -> list[str]:
    return [name for name in _list_files(folder) if name.endswith(SUFFIX)]


def read_folder(path: Path) -> Folder:
    names, present = _list_files(path), list_weight_files(path)
    index, listed = _read_index(path, names)
    # As transformers does, which leaves an old index behind when it saves a single file.
    if SINGLE in present and SINGLE not in listed.values():
        index, listed, present = None, {}, [SINGLE]
    files = sorted(set(listed.values())) if index else present
    if not files:
        raise ValueError(f"{path} holds no {SUFFIX} files. Pass the folder that `save_pretrained` wrote.")
    if index and (absent := [name for name in files if not (path / name).exists()]):
        raise ValueError(
            f"{path / index.name} lists {format_some(absent)}, missing from the folder. Download it again."
        )
    shards = {name: read_header(path / name) for name in files}
    tensors = _index_tensors(shards, path)
    for key, name in listed.items():
        if key not in tensors or tensors[key].path != path / name:
            raise ValueError(f"The index of {path} puts {key} in {name}, which lacks it. Download both again.")
    unused = [name for name in list_weight_files(path) if name not in shards and not _is_empty(path / name)]
    return Folder(
        path,
        shards,
        tensors,
        index,
        read_json(path / CONFIG) if CONFIG in names else None,
        tuple(_list_companions(path, names)),
        (f"Left out, as not part of the model in {path}: {format_some(unused)}.",) * bool(unused),
    )


def _is_empty(path: Path) -> bool:
    """Return whether a shard has no tensors. Fusion can empty a shard, which no index then lists."""
    try:
        return not read_header(path).tensors
    except ValueError:
        return False


def _list_companions(folder: Path, names: list[str]) -> list[Path]:
    templates = _list_files(folder / TEMPLATES) if (folder / TEMPLATES).is_dir() else []
    return [
        *map(Path, filter(_is_companion, names)),
        *(Path(TEMPLATES, name) for name in filter(_is_companion, templates)),
    ]


def _is_companion(name: str) -> bool:
    is_about_weights = name in (NAME_MAP, MANIFEST) or name.endswith(".index.json")
    return not is_about_weights and any(fnmatch(name, pattern) for pattern in COMPANIONS)


def _read_index(folder: Path, names: list[str]) -> tuple[Index | None, dict[str, str]]:
    found = [name for name in (INDEX, NAME_MAP) if name in names][:1]
    found = found or [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    if len(found) > 1:
        raise ValueError(f"{folder} has several indexes: {format_some(found)}. Keep one model in a folder.")
    if not found:
        return None, {}
    table = read_json(path := folder / found[0])
    table = {"weight_map": table} if path.name == NAME_MAP else normalize_keys(table)
    if not isinstance(listed := table.get("weight_map"), dict) or not listed:
        raise ValueError(f"{path} has no weight_map from keys to file names. Download it again, or delete it.")
    return Index(path.name, table.get("metadata")), {key: file_name(name, path) for key, name in listed.items()}


def file_name(value: object, listing: Path, suffix: str = SUFFIX) -> str:
    """Return a file name from an index, after checking the text. A hub cache's links rightly lead out of the folder."""
    name = posixpath.normpath(value.replace("\\", "/")) if isinstance(value, str) else ""
    if "/" in name or ":" in name:
        raise ValueError(
            f"{listing} points outside its folder, to {format_value(value)}. List only files that lie beside it."
        )
    if not name.endswith(suffix) or not name.isprintable():
        raise ValueError(
            f"{listing} lists {format_value(value)}, which is not the name of a {suffix} file. Correct it."
        )
    return name


def _index_tensors(shards: Mapping[str, Header], folder: Path) -> dict[str, TensorEntry]:
    tensors: dict[str, TensorEntry] = {}
    for name, header in shards.items():
        for tensor in header.tensors:
            if (first := tensors.setdefault(tensor.key, tensor)) is not tensor:
                raise ValueError(
                    f"{tensor.key} is in both {first.path} and {folder / name}. Keep one model in a folder."
                )
    return tensors
