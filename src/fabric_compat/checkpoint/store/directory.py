"""Find, commit and retire the numbered checkpoints of one folder, in an order that survives a kill."""

from __future__ import annotations

import json
import math
import re
import secrets
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from fabric_compat.checkpoint._paths import CheckpointInfo
from fabric_compat.checkpoint.store.storage import Storage

# Format 2 only adds keys to format 1, so one reader opens both.
FORMAT = 2
MARKER = "fabric-compat.json"
_TOKEN = re.compile(r"[0-9a-f]{32}")
_OUR_FILE = re.compile(r"rank-\d+\.(bin|json)|draft")


class DamagedCheckpointError(ValueError):
    """A file is missing or differs from what was written. Disk and network errors stay an `OSError`."""


@dataclass(frozen=True)
class Receipt:
    """What one rank has written."""

    data_size: int
    index_size: int
    index_crc: int


@dataclass(frozen=True)
class Commit:
    # The folder of the files. It is new for each save, so that overwriting a number never touches the old ones.
    token: str
    ranks: tuple[Receipt, ...]
    metric: float | None = None
    hosts: int | None = None
    # The tokens of other hosts' checkpoints that lay ahead when this host resumed, and so belong to another timeline.
    abandons: tuple[str, ...] = ()

    def to_json(self) -> bytes:
        fields = {
            "format": FORMAT,
            "token": self.token,
            "ranks": [
                {"data_size": rank.data_size, "index_size": rank.index_size, "index_crc": rank.index_crc}
                for rank in self.ranks
            ],
            "metric": self.metric,
            "hosts": self.hosts,
            "abandons": self.abandons,
        }
        return json.dumps({**fields, "crc": _compute_crc(fields)}, indent=1).encode()


def _compute_crc(fields: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def make_token() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Retention:
    last: int | None
    best: int
    mode: Literal["min", "max"]

    def rank_by_metric(self, commits: Mapping[int, Commit | None]) -> list[int]:
        """Return the numbers that have a metric, best first. Of equal ones, the earliest comes first."""
        sign = 1 if self.mode == "min" else -1
        metrics = {number: commit.metric for number, commit in commits.items() if commit and commit.metric is not None}
        return [number for _, number in sorted((sign * x, n) for n, x in metrics.items() if not math.isnan(x))]

    def list_expired(self, commits: Mapping[int, Commit | None]) -> list[int]:
        older = [] if self.last is None else sorted(commits)[: -self.last]
        best = self.rank_by_metric(commits)[: self.best]
        return [candidate for candidate in older if candidate not in best]


class CheckpointDirectory:
    def __init__(self, directory: str, name: str, options: Mapping[str, object]) -> None:
        self.directory, self.name, self.storage = directory, name, Storage(directory, options)

    def path(self, number: int) -> str:
        return str(CheckpointInfo(f"{self.directory.removesuffix('/')}/{self.name}", number))

    def file(self, number: int, *parts: str) -> str:
        return "/".join([f"{self.name}-{number}", *parts])

    def is_checkpoint_itself(self) -> bool:
        return MARKER in self.storage.names()

    def _list_started(self) -> list[int]:
        found = (re.fullmatch(rf"{re.escape(self.name)}-([1-9][0-9]*)", name) for name in self.storage.names())
        return sorted(int(match[1]) for match in found if match)

    def list_unmarked(self) -> list[int]:
        """Return the numbers that have files of a save, but no marker."""
        listings = {number: self.storage.names(self.file(number)) for number in self._list_started()}
        return [
            number for number, names in listings.items() if MARKER not in names and any(map(_TOKEN.fullmatch, names))
        ]

    def read_commit(self, number: int) -> Commit:
        try:
            fields = json.loads(self.storage.read(self.file(number, MARKER)))
            is_intact = fields.pop("crc") == _compute_crc(fields)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"Checkpoint {self.path(number)} does not exist") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            is_intact = False
        if is_intact and fields["format"] > FORMAT:
            raise ValueError(f"{self.path(number)} is in format {fields['format']}. Upgrade fabric-compat to open it.")
        if not (is_intact and _TOKEN.fullmatch(fields["token"])):
            raise DamagedCheckpointError(f"{self.path(number)} is damaged: {MARKER} is not as it was written")
        ranks = tuple(Receipt(rank["data_size"], rank["index_size"], rank["index_crc"]) for rank in fields["ranks"])
        return Commit(fields["token"], ranks, fields["metric"], fields["hosts"], tuple(fields["abandons"]))

    def commits(self) -> dict[int, Commit | None]:
        """Return the commits by rising number, with `None` for one whose marker is damaged."""
        found: dict[int, Commit | None] = {}
        for number in self._list_started():
            try:
                found[number] = self.read_commit(number)
            except DamagedCheckpointError:
                found[number] = None
            except FileNotFoundError:
                continue
        return found

    def check_sizes(self, number: int, commit: Commit, ranks: Collection[int]) -> None:
        for rank in ranks:
            receipt = commit.ranks[rank]
            for name, size in {f"rank-{rank}.bin": receipt.data_size, f"rank-{rank}.json": receipt.index_size}.items():
                try:
                    found = self.storage.size(self.file(number, commit.token, name))
                except FileNotFoundError:
                    raise DamagedCheckpointError(f"{self.path(number)} is damaged: {name} is missing") from None
                if found != size:
                    raise DamagedCheckpointError(f"{self.path(number)} is damaged: {name} has {found} of {size} bytes")

    def commit(self, number: int, commit: Commit, existing: Collection[int]) -> None:
        """Write the marker.

        Later numbers are retired first, from the top, so that a kill leaves one unbroken history.
        """
        for later in sorted((found for found in existing if found > number), reverse=True):
            self.retire(later)
        draft = self.file(number, commit.token, "draft")
        self.storage.publish(self.file(number, MARKER), commit.to_json(), draft, replaces=number in existing)

    def retire(self, number: int) -> None:
        self.storage.remove(self.file(number, MARKER), durably=True)

    def sweep(self, kept: Mapping[int, Commit | None]) -> None:
        """Delete the files that no marker names: those of retired checkpoints, and of saves that were killed."""
        for number in self._list_started():
            commit = kept.get(number)
            if number in kept and commit is None:
                continue
            for token in filter(_TOKEN.fullmatch, self.storage.names(self.file(number))):
                if commit is not None and token == commit.token:
                    self.storage.remove(self.file(number, token, "draft"))
                else:
                    self.discard(number, token)

    def discard(self, number: int, token: str) -> None:
        for name in filter(_OUR_FILE.fullmatch, self.storage.names(self.file(number, token))):
            self.storage.remove(self.file(number, token, name))
        self.storage.remove_if_empty(self.file(number, token))
        self.storage.remove_if_empty(self.file(number))
