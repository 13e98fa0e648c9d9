"""Apply the rules to one key, in either direction."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fabric_compat.weights._rules import Fusion, WeightRules


@dataclass(frozen=True)
class Renamed:
    key: str
    # Whether a rule has named the layer that holds the tensor, and not only something around it.
    is_known: bool


@dataclass(frozen=True)
class Member:
    """A key in which a fusion has matched: `before`, then one of its names, then `after`."""

    fusion: Fusion
    before: str
    after: str

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.before + part + self.after for part in self.fusion.parts)


class Renamer:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        # Of two rules for one name, which happens on the way back, the first counts.
        self._table = {tuple(old.split(".")): new for old, new in reversed(list(pairs))}
        self._lengths = sorted(set(map(len, self._table)), reverse=True)

    def __call__(self, key: str) -> Renamed:
        segments, result = tuple(key.split(".")), []
        at = matched_to = 0
        while at < len(segments):
            runs = (segments[at : at + length] for length in self._lengths)
            if run := next((run for run in runs if run in self._table), None):
                result.append(self._table[run])
                at = matched_to = at + len(run)
            else:
                result.append(segments[at])
                at += 1
        return Renamed(".".join(result), matched_to >= max(1, len(segments) - 1))


def forwards(rules: WeightRules) -> Renamer:
    return Renamer(rules.rename)


def backwards(rules: WeightRules) -> Renamer:
    return Renamer((new, old) for old, new in rules.rename)


def as_part(key: str, fusions: Sequence[Fusion]) -> Member | None:
    """Return the fusion that takes this Hugging Face key, if any."""
    return _member(key, ((fusion, part) for fusion in fusions for part in fusion.parts))


def as_fused(key: str, fusions: Sequence[Fusion]) -> Member | None:
    """Return the fusion that produces this key of the user's model, if any."""
    return _member(key, ((fusion, fusion.into) for fusion in fusions))


def _member(key: str, names: Iterable[tuple[Fusion, str]]) -> Member | None:
    for fusion, name in names:
        if (at := f".{key}.".find(f".{name}.")) >= 0:
            return Member(fusion, key[:at], key[at + len(name) :])
    return None


def renamed_prefix(member: Member, rename: Renamer) -> str:
    return member.before and f"{rename(member.before[:-1]).key}."


def find_keys_beyond_layers(count: int, hf_keys: Mapping[str, str]) -> set[str]:
    """Return the keys that a model with only the first `count` layers lacks, judged by their Hugging Face keys."""
    found = {key: re.search(r"(?:^|\.)layers\.(\d+)\.", hf_key) for key, hf_key in hf_keys.items()}
    layers = {key: int(match[1]) for key, match in found.items() if match}
    if count > (most := max(layers.values(), default=-1) + 1):
        raise ValueError(f"num_hidden_layers is {count}, but the weights have {most} layers. Ask for no more.")
    return {key for key, layer in layers.items() if layer >= count}


def changes_any(keys: Iterable[str], rules: WeightRules) -> bool:
    rename = forwards(rules)
    return any(rename(key).key != key or as_part(key, rules.fuse) for key in keys)
