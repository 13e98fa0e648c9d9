"""Keep the ranks of a Hydra sweep in one folder and in one job. Under `ddp`, each rank runs the whole sweep."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fabric_compat.comm.all_ranks import require_all_ranks_or_abort
from fabric_compat.utils import patches

_SWEEP_FLAGS = ("-m", "--multirun")
_joined_job: tuple[str, int] | None = None


def _get_sweep_config() -> Any:
    """Return Hydra's own configuration if this process is in a job of a sweep, and otherwise `None`."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    config = module.HydraConfig.get()
    return config if "num" in config.job else None


@contextmanager
def pass_on_sweep_folder() -> Iterator[None]:
    """Give the scripts that start in the block this sweep's folder. Its name would have their own start time."""
    with patches.HYDRA_ARGUMENTS.temporarily():
        if (config := _get_sweep_config()) is not None:
            # Hydra takes its overrides only in one run of arguments, and Fabric appends some.
            arguments = sorted(sys.argv[1:], key=lambda argument: argument not in _SWEEP_FLAGS)
            folder = str(config.sweep.dir).replace('"', '\\"')
            patches.HYDRA_ARGUMENTS.set_attribute(sys, "argv", [sys.argv[0], *arguments, f'hydra.sweep.dir="{folder}"'])
        yield


def join_sweep_job() -> None:
    """Wait until every rank has reached this job of the sweep, if there is one.

    Hydra catches a job's error and goes on, so a rank that failed alone would mix its next job with the others' last.
    """
    global _joined_job
    if (config := _get_sweep_config()) is not None and _joined_job != (job := (config.sweep.dir, config.job.num)):
        _joined_job = job
        require_all_ranks_or_abort(f"job {config.job.num} of the Hydra sweep")
