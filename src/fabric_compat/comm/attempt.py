"""Agree on a name for this attempt of a job, in a store that still holds the keys of earlier attempts.

`torchrun --max-restarts` keeps one store for all attempts, and its count of restarts differs between the machines.
"""

from __future__ import annotations

import os
import secrets

import torch.distributed as dist


def is_store_kept_between_attempts() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class Attempt:
    """A handshake that no old key can satisfy.

    Each rank posts a random token, and rank 0 answers under that token with its own, which is the attempt's name.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store, self._rank = dist.PrefixStore("fabric-compat/attempt", store), rank
        self.name = secrets.token_hex(8)
        # The ranks whose answer this rank still needs.
        self.missing = [0] if rank else list(range(1, world_size))
        self._store.set(f"token/{rank}", self.name)

    def advance(self) -> bool:
        """Take the next step without waiting, and return whether `name` is now agreed."""
        if self._rank == 0:
            self.missing = [rank for rank in self.missing if not self._invite(rank)]
        elif self.missing and self._store.check([f"invitation/{self.name}"]):
            self.name, self.missing = self._store.get(f"invitation/{self.name}").decode(), []
            self._store.set(f"joined/{self.name}/{self._rank}", "1")
        return not self.missing

    def _invite(self, rank: int) -> bool:
        """Answer the rank's latest token, and return whether the rank has joined."""
        if self._store.check([f"joined/{self.name}/{rank}"]):
            return True
        if self._store.check([f"token/{rank}"]):
            self._store.set(f"invitation/{self._store.get(f'token/{rank}').decode()}", self.name)
        return False
