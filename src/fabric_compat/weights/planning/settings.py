"""Read the head counts and `qkv_concat` from the caller's config, and then from `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from fabric_compat.utils.types import Kwargs
from fabric_compat.weights.files.text import format_value, normalize_keys

# Our name, then those of transformers and litgpt.
_SPELLINGS = {
    "num_heads": ("num_heads", "num_attention_heads", "n_head"),
    "n_kv_heads": ("n_kv_heads", "num_key_value_heads", "n_query_groups"),
    "hidden_size": ("hidden_size", "n_embd"),
    "head_dim": ("head_dim", "head_size"),
    "qkv_concat": ("qkv_concat",),
}


@dataclass(frozen=True)
class Settings:
    num_heads: int | None = None
    n_kv_heads: int | None = None
    hidden_size: int | None = None
    head_dim: int | None = None
    qkv_concat: bool | None = None

    def known(self) -> Kwargs:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def over(self, other: Settings) -> Settings:
        return replace(other, **self.known())

    def against(self, other: Settings) -> list[str]:
        theirs = other.known()
        differing = {name: value for name, value in self.known().items() if theirs.get(name, value) != value}
        return [f"{name}={value} (not {theirs[name]})" for name, value in differing.items()]


def parse_settings(config: object) -> Settings:
    if config is None:
        return Settings()
    if isinstance(config, Mapping):
        table = normalize_keys(config)
        _check_for_typos(table)
    else:
        names = (name for spellings in _SPELLINGS.values() for name in spellings)
        table = {name: getattr(config, name) for name in names if hasattr(config, name)}
    is_empty = isinstance(config, Mapping) and not config
    if not is_empty and not any(name in table for spellings in _SPELLINGS.values() for name in spellings):
        raise ValueError(
            f"config is {format_value(config)}. "
            f"Pass an object or a mapping with any of {', '.join(_SPELLINGS)}, or None."
        )
    return _from_table(table, "config")


def read_settings(table: Mapping[str, object] | None, place: str) -> Settings:
    outer = normalize_keys(table or {})
    text = outer.get("text_config")
    return _from_table({**outer, **(normalize_keys(text) if isinstance(text, dict) else {})}, place)


def _check_for_typos(table: Mapping[str, object]) -> None:
    """Reject a near miss of a setting that the table lacks. Other keys may be part of a full model config."""
    for ours in ("num_heads", "n_kv_heads", "hidden_size", "qkv_concat"):
        if not any(spelling in table for spelling in _SPELLINGS[ours]) and (
            near := get_close_matches(ours, table, 1, 0.86)
        ):
            raise ValueError(f"config has no setting {near[0]!r}. Did you mean {ours!r}?")


def _from_table(table: Mapping[str, object], place: str) -> Settings:
    values: Kwargs = {}
    for ours, spellings in _SPELLINGS.items():
        if name := next((spelling for spelling in spellings if table.get(spelling) is not None), None):
            values[ours] = (_parse_bool if ours == "qkv_concat" else parse_count)(table[name], f"{name} in {place}")
    return Settings(**values)


def _parse_bool(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{place} must be True or False, not {format_value(value)}.")
    return value


def parse_count(value: Any, place: str) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or value < 1:
        raise ValueError(f"{place} must be a whole number above 0, not {format_value(value)}.")
    return int(value)
