"""Rules as data: which names change, and which tensors are fused. The same table is read in both directions."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabric_compat.utils.suggest import suggest_choice
from fabric_compat.weights.files.text import read_toml, settings_of, shown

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
    """How Hugging Face's names and tensors become those of your model.

    A name in a rule matches whole dotted segments anywhere in a key. Keys are read from the left, the longest match
    wins, and no segment is renamed twice. A fusion that is `optional` happens only with `qkv_concat`. For example::

        WeightRules(
            rename={"model.layers": "blocks", "self_attn.o_proj": "attention.out"},
            fuse=[{"parts": ["mlp.gate_proj", "mlp.up_proj"], "into": "mlp.gate_up", "order": "stacked"}],
        )
    """

    rename: tuple[tuple[str, str], ...]
    fuse: tuple[Fusion, ...]
    write_tied_head: bool
    name: str = field(compare=False)

    def __init__(
        self,
        rename: Mapping[str, str] | None = None,
        fuse: Sequence[Mapping[str, Any]] = (),
        *,
        write_tied_head: bool = False,
        name: str = "custom",
    ) -> None:
        if not isinstance(fuse, (list, tuple)):
            raise ValueError(f"fuse must be a list of tables ([[fuse]] in TOML), not {shown(fuse)}.")
        if not isinstance(name, str):
            raise ValueError(f"name must be text, not {shown(name)}.")
        vars(self).update(
            rename=tuple(_renames({} if rename is None else rename)),
            fuse=tuple(_fusion(entry, f"fuse[{at}]") for at, entry in enumerate(fuse)),
            write_tied_head=_flag(write_tied_head, "write_tied_head"),
            name=name,
        )
        if not self.rename and not self.fuse:
            raise ValueError("The rules are empty. Give them something to rename or to fuse.")
        _refuse_repeats([old for old, _ in self.rename], "is renamed twice")
        _refuse_repeats([part for fusion in self.fuse for part in fusion.parts], "is fused twice")
        _refuse_repeats([fusion.into for fusion in self.fuse], "is the result of two fusions")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> WeightRules:
        """Read a file with `version = 1` and the constructor's arguments."""
        table = read_toml(file := Path(path).expanduser())
        try:
            return rules_from({"name": file.stem, **settings_of(table)})
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None


def rules_from(table: Mapping[str, Any]) -> WeightRules:
    given = dict(table)
    version = given.pop("version", None)
    if version is None:
        raise ValueError(f"The rules have no version. Make `version = {VERSION}` their first line.")
    if str(version) not in (f"{VERSION}", f"{VERSION}.0"):
        raise ValueError(f"The rules are of version {shown(version)}, not {VERSION}. Upgrade fabric-compat.")
    _refuse_unknown(given, _SETTINGS, "The file")
    return WeightRules(**given)


def table_of(rules: WeightRules) -> dict[str, Any]:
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


def _renames(table: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    if not isinstance(table, Mapping):
        raise ValueError(f"rename must map Hugging Face's names to yours, but is {shown(table)}.")
    for old, new in table.items():
        name = prefix + _name(old, "A name in rename")
        # TOML makes nested tables of a dotted name that has no quotes.
        yield from _renames(new, f"{name}.") if isinstance(new, Mapping) else [(name, _name(new, f"rename[{name!r}]"))]


def _fusion(table: object, place: str) -> Fusion:
    if not isinstance(table, Mapping):
        raise ValueError(f"{place} must be a table of parts, into and order, not {shown(table)}.")
    given = settings_of(table)
    _refuse_unknown(given, _FUSION_SETTINGS, place)
    parts, order = given.get("parts"), str(given.get("order")).strip().lower()
    if order not in ORDERS:
        raise ValueError(f"{place} has the order {shown(given.get('order'))}. {suggest_choice(order, ORDERS)}")
    if not isinstance(parts, (list, tuple)) or len(parts) < 2 or (order in QKV_ORDERS and len(parts) != 3):
        wanted = "the names of query, key and value" if order in QKV_ORDERS else "two or more names"
        raise ValueError(f"{place}.parts must list {wanted} for the order {order!r}, but is {shown(parts)}.")
    return Fusion(
        tuple(_name(part, f"{place}.parts") for part in parts),
        _name(given.get("into"), f"{place}.into"),
        order,
        _flag(given.get("optional", False), f"{place}.optional"),
    )


def _name(value: object, place: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", value.strip()):
        raise ValueError(f"{place} is {shown(value)}. Write whole segments, without patterns, as in 'mlp.up_proj'.")
    return value.strip()


def _flag(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{place} must be true or false, not {shown(value)}.")
    return value


def _refuse_unknown(given: Collection[str], known: Sequence[str], place: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{place} has no setting {shown(name)}. {suggest_choice(name, known)}")


def _refuse_repeats(names: Sequence[str], fault: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{name!r} {fault}. Remove one of the rules.")
        seen.add(name)
