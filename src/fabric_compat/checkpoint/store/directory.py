"""Find, commit and retire the numbered checkpoints of one folder, in an order that survives a kill."""

from __future__ import annotations

import json
import math
import re
import secrets
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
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
    # Whether the lowest or the highest metric is best.
    best_mode: Literal["min", "max"] | None = None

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
            **({} if self.best_mode is None else {"best_mode": self.best_mode}),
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
        best = self.rank_by_metric(commits)[: self.best] if older and self.best else []
        return [candidate for candidate in older if candidate not in best]


class CheckpointDirectory:
    # The commits as this object's last save left them, so that the next one need not read every marker again.
    _known: dict[int, Commit | None] | None = None

    def __init__(self, directory: str, name: str, options: Mapping[str, object]) -> None:
        self.directory, self.name, self.storage = directory, name, Storage(directory, options)

    def path(self, number: int) -> str:
        return str(CheckpointInfo(f"{self.storage.locate(self.directory).removesuffix('/')}/{self.name}", number))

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
        abandons = tuple(fields["abandons"])
        return Commit(fields["token"], ranks, fields["metric"], fields["hosts"], abandons, fields.get("best_mode"))

    def commits(self) -> dict[int, Commit | None]:
        """Return the commits by rising number, with `None` for one whose marker is damaged."""
        started = self._list_started()
        # A writer may retire all that was listed before it is read. It has then committed a later one.
        while not (found := self._read_commits(started)) and started != (now := self._list_started()):
            started = now
        return found

    def _read_commits(self, numbers: Iterable[int]) -> dict[int, Commit | None]:
        found: dict[int, Commit | None] = {}
        for number in numbers:
            try:
                found[number] = self.read_commit(number)
            except DamagedCheckpointError:
                found[number] = None
            except FileNotFoundError:
                continue
        return found

    def recall_commits(self) -> dict[int, Commit | None]:
        """Return what `commits` does. If this object wrote the newest checkpoint, only that marker is read."""
        if self._known:
            self.storage.forget_listings()
            newest = next(reversed(self._known))
            found = {at: commit and commit.token for at, commit in self._read_commits([newest, newest + 1]).items()}
            if (own := self._known[newest]) is not None and found == {newest: own.token}:
                return self._known
        self._known = None
        return self.commits()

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
        known, self._known = self._known, None
        for later in sorted((found for found in existing if found > number), reverse=True):
            self.retire(later)
        draft = self.file(number, commit.token, "draft")
        self.storage.publish(self.file(number, MARKER), commit.to_json(), draft, replaces=number in existing)
        if known and next(reversed(known)) == number - 1:
            known[number] = commit
            self._known = known

    def rotate(self, retention: Retention, list_spared: Callable[[], Collection[int]]) -> None:
        """Delete the checkpoints that have expired with the latest commit, and what killed saves have left."""
        commits = self.recall_commits()
        was_swept, self._known = self._known is not None, None
        expired = retention.list_expired(commits)
        expired = sorted({*expired} - {*list_spared()}) if expired else []
        for number in expired:
            self.retire(number)
            del commits[number]
        self._sweep([*expired, next(reversed(commits))] if was_swept else self._list_started(), commits)
        # A best checkpoint stays when another writer goes on, so its marker would not show that.
        self._known = None if retention.best and retention.last is not None else commits

    def retire(self, number: int) -> None:
        self.storage.remove(self.file(number, MARKER), durably=True)

    def _sweep(self, numbers: Iterable[int], kept: Mapping[int, Commit | None]) -> None:
        """Delete the files that no marker names: those of retired checkpoints, and of saves that were killed."""
        for number in numbers:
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
