"""`MultihostCheckpoint`, for hosts that save independently of each other."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fabric_compat.checkpoint._checkpoint import Checkpoint, Head
from fabric_compat.checkpoint._paths import safe_normpath
from fabric_compat.checkpoint.locating import PathLike
from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit, DamagedCheckpointError, Receipt
from fabric_compat.checkpoint.store.storage import Storage
from fabric_compat.comm.collectives import is_distributed
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.comm.peers import find_all_ranks
from fabric_compat.diagnostics.warning import warn_user

Hosts = Mapping[int, tuple[CheckpointDirectory, Mapping[int, Commit | None]]]


class MultihostCheckpoint(Checkpoint):
    """A `Checkpoint` in which each process saves alone, and all resume from the newest number that all have saved.

    Args:
        multihost_base_directory: Each process writes to `<multihost_base_directory>-<host_id>`.
        side_state: As for `Checkpoint`.
        host_id: The number of this process. The default is its rank, or the number of its TPU core.
        num_hosts: The number of processes. The default is the number of ranks or TPU cores.
        max_to_keep: As for `Checkpoint`, but at least 2, because one host may be a save ahead.
        options: The other keywords of `Checkpoint`.
    """

    _gathers = True

    def __init__(
        self,
        multihost_base_directory: PathLike,
        side_state: Mapping[str, object] | None = None,
        *,
        host_id: int | None = None,
        num_hosts: int | None = None,
        max_to_keep: int | None = 5,
        **options: Any,
    ) -> None:
        if isinstance(max_to_keep, int) and max_to_keep < 2:
            raise ValueError(f"max_to_keep={max_to_keep} must be 2 or more, since one host may be a save ahead.")
        if host_id is None and ((ranks := find_all_ranks()).size > 1 or is_distributed()):
            host_id, num_hosts = ranks.index, num_hosts or ranks.size
        self.host_id, self._num_hosts = 0 if host_id is None else host_id, num_hosts
        if not isinstance(self.host_id, int) or not 0 <= self.host_id < (num_hosts or self.host_id + 1):
            raise ValueError(f"host_id={host_id!r} must be a number from 0, and below num_hosts={num_hosts}.")
        self.multihost_base_directory = safe_normpath(multihost_base_directory)
        self._abandons: tuple[str, ...] = ()
        own = f"{self.multihost_base_directory}-{self.host_id}"
        super().__init__(own, side_state, max_to_keep=max_to_keep, **options)

    def get_latest_checkpoint_to_restore_from(self) -> str | None:
        """Return this host's path of the newest number that every host has committed, or `None`."""
        number = max(_find_common_numbers(self._read_hosts()), default=None)
        return None if number is None else self._series.path(number)

    def _join_ranks(self) -> None:
        pass

    def _make_coordinator(self, call: str) -> Coordinator:
        self._prepare_call()
        return Coordinator()

    def _make_commit(self, token: str, receipts: Sequence[Receipt], metric: float | None) -> Commit:
        return replace(super()._make_commit(token, receipts, metric), hosts=self._num_hosts, abandons=self._abandons)

    def _continue_from(self, number: int, head: Head) -> None:
        super()._continue_from(number, head)
        others = (commits for host, (_, commits) in self._read_hosts().items() if host != self.host_id)
        self._abandons = tuple(
            commit.token for commits in others for at, commit in commits.items() if commit and at > number
        )

    def _locate_base(self) -> str:
        return self._series.storage.locate(self.base_directory).removesuffix(f"-{self.host_id}")

    def _read_hosts(self) -> Hosts:
        """Return the commits of the hosts that have a folder, and of those that should have one."""
        parent, name = posixpath.split(self._locate_base())
        pattern = rf"{re.escape(name)}-(0|[1-9][0-9]*)"
        found = filter(None, (re.fullmatch(pattern, entry) for entry in Storage(parent or ".", self._options).names()))
        hosts = {host: self._read_host(host) for host in {self.host_id, *(int(match[1]) for match in found)}}
        counts = [commit.hosts or 0 for _, commits in hosts.values() for commit in commits.values() if commit]
        return hosts | {
            host: self._read_host(host) for host in range(max([self._num_hosts or 0, *counts])) if host not in hosts
        }

    def _read_host(self, host: int) -> tuple[CheckpointDirectory, Mapping[int, Commit | None]]:
        folder = CheckpointDirectory(f"{self._locate_base()}-{host}", self.checkpoint_name, self._options)
        return folder, folder.commits()

    def _is_new_run(self) -> bool:
        hosts = self._read_hosts()
        return not hosts[self.host_id][1] and not _has_history(hosts)

    def _numbers_to_try(self, commits: Mapping[int, Commit | None]) -> Sequence[int]:
        """Return a single number, because a host that fell back alone would resume at another step than the rest."""
        hosts = self._read_hosts()
        recorded = {their.hosts for _, theirs in hosts.values() for their in theirs.values() if their and their.hosts}
        if self._num_hosts is not None and recorded - {self._num_hosts}:
            raise RuntimeError(
                f"{self.multihost_base_directory}-* was saved by {max(recorded - {self._num_hosts})} hosts, not "
                f"{self._num_hosts}. Start that many, or read a host's folder with `load_state_dict`."
            )
        for number in sorted(_find_common_numbers(hosts), reverse=True):
            try:
                for folder, _ in hosts.values():
                    folder.check_sizes(number, folder.read_commit(number), [0])
            except DamagedCheckpointError as error:
                warn_user(f"{error}. Falling back to the one before.", RuntimeWarning)
            else:
                return [number]
        if _has_history(hosts):
            newest = ", ".join(
                f"host {host}: {max(committed, default='none')}" for host, (_, committed) in sorted(hosts.items())
            )
            raise RuntimeError(
                f"The hosts of {self.multihost_base_directory} have no intact checkpoint in common (the newest are "
                f"{newest}). Bring back what is missing, or start again in other folders."
            )
        return list(commits)  # Other hosts have yet to save their first.

    def _numbers_to_spare(self) -> Collection[int]:
        """Keep the number from which all hosts would resume, however far this host is ahead of the slowest."""
        return [max(_find_common_numbers(self._read_hosts()), default=1)]


def _find_common_numbers(hosts: Hosts) -> set[int]:
    def is_of_one_timeline(number: int) -> bool:
        commits = [commit for _, theirs in hosts.values() if (commit := theirs[number])]
        return {commit.token for commit in commits}.isdisjoint(token for commit in commits for token in commit.abandons)

    return set(filter(is_of_one_timeline, set.intersection(*(set(commits) for _, commits in hosts.values()))))


def _has_history(hosts: Hosts) -> bool:
    return any(number > 1 for _, commits in hosts.values() for number in commits)
