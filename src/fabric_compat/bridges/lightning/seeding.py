"""Seeding as the old releases did it."""

from __future__ import annotations

import logging
import os
import random
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from fabric_compat.config.releases import Release, choose_release
from fabric_compat.diagnostics.warning import is_rank_zero, warn_user

_MAX_SEED = 2**32 - 1
_log = logging.getLogger("lightning.fabric.utilities.seed")


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed `random`, NumPy and torch, and optionally loader workers. Return the seed."""
    return seed_for(choose_release().release, seed, workers, verbose)


def seed_for(release: Release, seed: int | None, workers: bool, verbose: bool) -> int:
    if not release.picks_random_seed:
        return int(import_module("lightning.fabric").seed_everything(seed, workers, verbose))
    seed = _choose_seed(seed)
    if verbose:
        _log.info("Global seed set to %d", seed)
    os.environ.update(PL_GLOBAL_SEED=str(seed), PL_SEED_WORKERS=str(int(workers)))
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def _choose_seed(seed: int | None) -> int:
    inherited = os.environ.get("PL_GLOBAL_SEED", "").strip()
    if seed is None and inherited.removeprefix("-").isdecimal():
        seed = int(inherited)
    if seed is not None and 0 <= int(seed) <= _MAX_SEED:
        return int(seed)
    picked = random.randint(0, _MAX_SEED)
    problem = "No seed was given" if seed is None else f"The seed {seed} is not between 0 and {_MAX_SEED}"
    if is_rank_zero():
        warn_user(f"{problem}, so it was set to {picked}.")
    return picked


def seed_workers_if_asked(loader: Any, release: Release, rank: int) -> None:
    """Seed a loader's workers as the release did after `seed_everything(workers=True)`, unless it seeds them itself."""
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", False) is None:
        from lightning.fabric.utilities.seed import pl_worker_init_function

        seed = seed_worker if release.seeds_workers_by_seed_sequence else pl_worker_init_function
        loader.worker_init_fn = partial(seed, rank=rank)


def seed_worker(worker_id: int, rank: int | None = None) -> None:
    """Give a loader worker the three random streams that it had in every 1.x release."""
    rank = getattr(rank_zero_only, "rank", 0) if rank is None else rank
    root = np.random.SeedSequence([torch.initial_seed() - worker_id, worker_id, rank])
    for_torch, for_python = root.spawn(2)
    high, low = map(int, for_python.generate_state(2, np.uint64))
    np.random.seed(root.generate_state(4))
    torch.manual_seed(int(for_torch.generate_state(1, np.uint64)[0]))
    random.seed(high << 64 | low)
