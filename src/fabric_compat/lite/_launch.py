"""Start the processes and enter `run`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
from lightning.fabric.utilities.seed import reset_seed
from torch.nn import Module
from torch.utils.data import BatchSampler, DataLoader

from fabric_compat.bridges.torch.zero_grad import leave_zeros, leaving_zeros
from fabric_compat.comm.rank_monitor import record_errors_of_run
from fabric_compat.config import settings
from fabric_compat.internals.fabric_data import _replace_dunder_methods
from fabric_compat.internals.fabric_launchers import start_method
from fabric_compat.launch.launchers import start_other_scripts
from fabric_compat.launch.ranks import check_job, join_job, spawn_ranks, warn_of_unshared_weights
from fabric_compat.launch.supervisor.script import record_failures
from fabric_compat.lite._loader_arguments import store_loader_arguments
from fabric_compat.lite._old_command import was_started_by_command
from fabric_compat.lite._state import LiteState
from fabric_compat.utils import patches
from fabric_compat.utils.loggers import flush_logs, register_loggers


def spawns(state: LiteState) -> bool:
    """Return whether `run` happens in new processes, while this process only waits."""
    return start_method(state.strategy) not in (None, "popen")


def launch(state: LiteState, function: Callable[[], object], reachable: object = None) -> object:
    """Call `function` on every rank and return what it returns on the first rank of this machine."""
    if state.running:
        return function()
    settings.renew_paths_for_children()
    if spawns(state) and not state.started:
        return _spawn(state, function, reachable)
    start_here(state)
    with record_failures():
        return _call_as_run(state, function)


def start_here(state: LiteState, *, reseed: bool = True) -> None:
    """Make this process a rank, and start the others by running the script again if nobody else has."""
    strategy = state.strategy
    if not state.started and not spawns(state):
        check_job(state.strategy, state.fabric.connector.cluster_environment, state.release)
        started = 0 if strategy.launcher is None else start_other_scripts(strategy)
        if state.release.launch_draws_from_numpy:
            # The old launcher slept a random time after each child, which moved rank 0's generator on.
            np.random.random_sample(started)
    state.started = True
    register_loggers(state.fabric.loggers)
    state.fabric.mark_launched()
    start = "spawn" if spawns(state) else start_method(strategy)
    if reseed and start in state.release.reseeds_on_start:
        reset_seed()
    join_job(strategy)


def set_up_environment(state: LiteState) -> None:
    """Start the ranks for `self._strategy.setup_environment()`, which programs call in order to work outside `run`."""
    if state.started or not spawns(state):
        start_here(state)
        work_outside_run(state)


def start_as_commanded(state: LiteState) -> None:
    """Start the ranks from the constructor, as 1.9's command did, if a command has said what job to run.

    A script that names its own devices may only want to look at the object, so its ranks start when it needs them.
    So do those under a bare `torchrun`, where the script may still call `init_process_group` itself.
    """
    has_options = not state.overrides.given().keys().isdisjoint(("devices", "num_nodes", "strategy"))
    if has_options or was_started_by_command():
        start_if_never_launched(state)


def start_if_never_launched(state: LiteState) -> None:
    if state.never_launches and not state.started and state.strategy.launcher is not None:
        set_up_environment(state)


def work_outside_run(state: LiteState) -> None:
    if state.old_path is not None and state.release.zero_grad_leaves_zeros and not state.running:
        leave_zeros()


def _call_as_run(state: LiteState, function: Callable[[], object]) -> object:
    with ExitStack() as stack:
        if state.release.run_is_in_sharded_context:
            stack.enter_context(getattr(state.strategy, "module_sharded_context", nullcontext)())
        stack.enter_context(patches.LOADER_ARGUMENTS.temporarily())
        if state.release.stores_loader_arguments:
            store_loader_arguments()
        if state.release.zero_grad_leaves_zeros:
            stack.enter_context(leaving_zeros())
        for recording in (_replace_dunder_methods(DataLoader, "dataset"), _replace_dunder_methods(BatchSampler)):
            recording.__enter__()
            # Lightning undoes these patches only if it sees no exception.
            patches.LOADER_ARGUMENTS.record(partial(recording.__exit__, None, None, None))
        stack.enter_context(record_errors_of_run())
        stack.enter_context(_mark_running(state))
        stack.callback(flush_logs, state.fabric.loggers)
        return function()


@contextmanager
def _mark_running(state: LiteState) -> Iterator[None]:
    state.running = True
    try:
        yield
    except AttributeError as error:
        if error.name == "module" and isinstance(error.obj, Module) and not state.release.module_is_ddp_wrapper:
            hint = "`model.module.module` is the layout of Lightning 1.5 and 1.6 under DDP. Select 1.6"
            error.args = (f'{error}. {hint}: `fabric-compat run --lightning 1.6`, or `release="1.6"`.',)
        raise
    finally:
        state.running = False


def _start_and_call(state: LiteState, function: Callable[[], object]) -> object:
    start_here(state)
    return _call_as_run(state, function)


def _spawn(state: LiteState, function: Callable[[], object], reachable: object) -> object:
    warn_of_unshared_weights(state.strategy, state.release, reachable, "`return model.state_dict()` from `run`")
    check_job(state.strategy, state.fabric.connector.cluster_environment, state.release)
    on_each_rank = partial(_start_and_call, state, function)
    return spawn_ranks(state.strategy, on_each_rank, carries_generators=state.release.spawn_carries_generators)
