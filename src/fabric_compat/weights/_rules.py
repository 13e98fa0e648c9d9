"""Rules as data: which names change, and which tensors are fused. The same table is read in both directions."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabric_compat.utils.suggest import suggest_choice
from fabric_compat.utils.types import Json
from fabric_compat.weights.files.text import format_value, normalize_keys, read_toml

VERSION = 1
QKV_ORDERS = ("grouped", "flat")
ORDERS = (*QKV_ORDERS, "interleaved", "stacked")
_SETTINGS = ("version", "name", "rename", "fuse", "write_tied_head")
_FUSION_SETTINGS = ("parts", "into", "order", "optional")


@dataclass(frozen=True)
class Fusion:
    parts: tuple[str, ...]
    into: str
    order: str
    optional: bool


@dataclass(frozen=True, init=False)
class WeightRules:
    """Says how Hugging Face's names and tensors become those of your model.

    A name in a rule matches whole dotted segments anywhere in a key. Keys are read from the left, the longest match
    wins, and no segment is renamed twice.

    Args:
        rename: Your name for each of Hugging Face's names.
        fuse: Tables of `parts`, `into` and `order`, each of which joins several tensors into one. A fusion that is
            `optional` happens only with `qkv_concat`.
        write_tied_head: Write the output head even where the source leaves it out as a copy of the embedding.
        name: The name by which messages refer to the rules.

    Raises:
        ValueError: If the rules are empty, malformed or ambiguous.

    Example:
        >>> from fabric_compat.weights import WeightRules
        >>> rules = WeightRules(
        ...     rename={"model.layers": "blocks", "self_attn.o_proj": "attention.out"},
        ...     fuse=[{"parts": ["mlp.gate_proj", "mlp.up_proj"], "into": "mlp.gate_up", "order": "stacked"}],
        ... )
    """

    rename: tuple[tuple[str, str], ...]
    fuse: tuple[Fusion, ...]
    write_tied_head: bool
    name: str = field(compare=False)

    def __init__(
        self,
        rename: Mapping[str, str] | None = None,
        fuse: Sequence[Mapping[str, object]] = (),
        *,
        write_tied_head: bool = False,
        name: str = "custom",
    ) -> None:
        if not isinstance(fuse, (list, tuple)):
            raise ValueError(f"fuse must be a list of tables ([[fuse]] in TOML), not {format_value(fuse)}.")
        if not isinstance(name, str):
            raise ValueError(f"name must be text, not {format_value(name)}.")
        vars(self).update(
            rename=tuple(_parse_renames({} if rename is None else rename)),
            fuse=tuple(_parse_fusion(entry, f"fuse[{index}]") for index, entry in enumerate(fuse)),
            write_tied_head=_parse_flag(write_tied_head, "write_tied_head"),
            name=name,
        )
        if not self.rename and not self.fuse:
            raise ValueError("The rules are empty. Give them something to rename or to fuse.")
        _check_unique([old for old, _ in self.rename], "is renamed twice")
        _check_unique([part for fusion in self.fuse for part in fusion.parts], "is fused twice")
        _check_unique([fusion.into for fusion in self.fuse], "is the result of two fusions")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> WeightRules:
        """Read a file with `version = 1` and the constructor's arguments."""
        table = read_toml(file := Path(path).expanduser())
        try:
            return parse_rules({"name": file.stem, **normalize_keys(table)})
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None


def parse_rules(table: Json) -> WeightRules:
    given = dict(table)
    version = given.pop("version", None)
    if version is None:
        raise ValueError(f"The rules have no version. Make `version = {VERSION}` their first line.")
    if str(version) not in (f"{VERSION}", f"{VERSION}.0"):
        raise ValueError(f"The rules are of version {format_value(version)}, not {VERSION}. Upgrade fabric-compat.")
    _check_known(given, _SETTINGS, "The file")
    return WeightRules(**given)


def rules_to_json(rules: WeightRules) -> Json:
    return {
        "version": VERSION,
        "rename": dict(rules.rename),
        "fuse": [
            {"parts": fusion.parts, "into": fusion.into, "order": fusion.order, "optional": fusion.optional}
            for fusion in rules.fuse
        ],
        "write_tied_head": rules.write_tied_head,
        "name": rules.name,
    }


def _parse_renames(table: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    if not isinstance(table, Mapping):
        raise ValueError(f"rename must map Hugging Face's names to yours, but is {format_value(table)}.")
    for old, new in table.items():
        name = prefix + _parse_name(old, "A name in rename")
        # TOML makes nested tables of a dotted name that has no quotes.
        yield from (
            _parse_renames(new, f"{name}.")
            if isinstance(new, Mapping)
            else [(name, _parse_name(new, f"rename[{name!r}]"))]
        )


def _parse_fusion(table: object, place: str) -> Fusion:
    if not isinstance(table, Mapping):
        raise ValueError(f"{place} must be a table of parts, into and order, not {format_value(table)}.")
    given = normalize_keys(table)
    _check_known(given, _FUSION_SETTINGS, place)
    parts, order = given.get("parts"), str(given.get("order")).strip().lower()
    if order not in ORDERS:
        raise ValueError(f"{place} has the order {format_value(given.get('order'))}. {suggest_choice(order, ORDERS)}")
    if not isinstance(parts, (list, tuple)) or len(parts) < 2 or (order in QKV_ORDERS and len(parts) != 3):
        wanted = "the names of query, key and value" if order in QKV_ORDERS else "two or more names"
        raise ValueError(f"{place}.parts must list {wanted} for the order {order!r}, but is {format_value(parts)}.")
    return Fusion(
        tuple(_parse_name(part, f"{place}.parts") for part in parts),
        _parse_name(given.get("into"), f"{place}.into"),
        order,
        _parse_flag(given.get("optional", False), f"{place}.optional"),
    )


def _parse_name(value: object, place: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", value.strip()):
        raise ValueError(
            f"{place} is {format_value(value)}. Write whole segments, without patterns, as in 'mlp.up_proj'."
        )
    return value.strip()


def _parse_flag(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{place} must be true or false, not {format_value(value)}.")
    return value


def _check_known(given: Collection[str], known: Sequence[str], place: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{place} has no setting {format_value(name)}. {suggest_choice(name, known)}")


def _check_unique(names: Sequence[str], fault: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{name!r} {fault}. Remove one of the rules.")
        seen.add(name)
