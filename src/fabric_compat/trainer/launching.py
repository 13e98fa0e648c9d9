"""Start a Trainer's ranks under our supervisor, and run `fit`, `test` or another entry point on each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import torch

from fabric_compat.bridges.torch.zero_grad import leaving_zeros
from fabric_compat.comm.rank_monitor import record_errors_of_run
from fabric_compat.config import settings
from fabric_compat.internals.fabric_launchers import start_method
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.launch.launchers import start_other_scripts
from fabric_compat.launch.ranks import check_job, join_job, spawn_ranks, warn_of_unshared_weights
from fabric_compat.launch.supervisor.script import record_failures
from fabric_compat.trainer.hooks.calling import call_callbacks, call_model
from fabric_compat.trainer.hooks.signatures import Hook
from fabric_compat.trainer.state import find_state, get_state, replace_helpers
from fabric_compat.utils import patches
from fabric_compat.utils.rng import GLOBAL_GENERATORS, preserve_states
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


@cache
def take_over_launching(package: TrainerPackage) -> None:
    patches.TRAINER_HOOKS.wrap(package["trainer.call"], "_call_and_handle_interrupt", _launch)


def _launch(today: Hook, trainer: Trainer, function: Hook, *args: object, **kwargs: object) -> object:
    strategy: Any = trainer.strategy
    if find_state(trainer) is None:
        return today(trainer, function, *args, **kwargs)
    entry_point = partial(function, *args, **kwargs)
    if strategy.launcher is None or type(strategy.accelerator).__name__ == "XLAAccelerator":
        return today(trainer, partial(_run_on_rank, trainer, entry_point))
    settings.renew_paths_for_children()
    check_job(strategy, strategy.cluster_environment, get_state(trainer).release)
    if start_method(strategy) != "popen":
        return _spawn(trainer, entry_point)
    if not torch.distributed.is_initialized():
        start_other_scripts(strategy)
    return _run_here(trainer, entry_point)


def _run_here(trainer: Trainer, entry_point: Callable[[], object]) -> object:
    """Make this process a rank, and run the entry point under Lightning's handling of errors."""
    state = get_state(trainer)
    strategy: Any = trainer.strategy
    today = state.package["trainer.call"]._call_and_handle_interrupt.__wrapped__
    # Lightning 2 seeds again while it makes the process group. `prepare_data` does that for the releases that did.
    with preserve_states(GLOBAL_GENERATORS):
        join_job(strategy)
    with (
        record_failures(),
        record_errors_of_run(),
        replace_helpers(strategy, _launcher=_Launched(start_method(strategy)), setup_environment=lambda: None),
    ):
        return today(trainer, partial(_run_on_rank, trainer, entry_point))


@dataclass
class _Launched:
    """The launcher of a rank that is running already."""

    _start_method: str | None

    def launch(self, function: Hook, *, trainer: Trainer) -> object:
        return function()


def _run_on_rank(trainer: Trainer, entry_point: Callable[[], object]) -> object:
    state = get_state(trainer)
    try:
        with leaving_zeros() if state.release.zero_grad_leaves_zeros else nullcontext():
            return entry_point()
    except KeyboardInterrupt as interrupt:
        if not state.release.returns_after_interrupt:
            raise
        if state.release.calls_keyboard_interrupt_hook:
            call_callbacks(trainer, "on_keyboard_interrupt")
        state.package["trainer.call"]._interrupt(trainer, interrupt)
        trainer._teardown()
        trainer.state.stage = None
        return None


@dataclass
class _Outcome:
    """What the waiting script learns from the first spawned rank."""

    result: object
    state: Any
    weights: StateDict | None
    metrics: StateDict
    best_files: list[StateDict]
    queued: list[object]


def _run_spawned(trainer: Trainer, entry_point: Callable[[], object]) -> _Outcome | None:
    result = _run_here(trainer, entry_point)
    model, queue = trainer.lightning_module, SimpleQueue[object]()
    weights = model.state_dict() if trainer.state.fn == "fit" else None
    if trainer.local_rank != 0:
        return None
    call_model(trainer, "add_to_queue", queue)
    names = ("best_model_path", "best_model_score", "last_model_path")
    best_files = [
        {name: vars(saver)[name] for name in names if name in vars(saver)} for saver in trainer.checkpoint_callbacks
    ]
    queued = [queue.get() for _ in range(queue.qsize())]
    return _Outcome(result, trainer.state, weights, dict(trainer.callback_metrics), best_files, queued)


def _spawn(trainer: Trainer, entry_point: Callable[[], object]) -> object:
    release, model, strategy = get_state(trainer).release, trainer.lightning_module, trainer.strategy
    if trainer.world_size > 1 and trainer.state.fn == "fit":
        warn_of_unshared_weights(strategy, release, model, "the model after `fit`, as before")
    try:
        outcome = spawn_ranks(
            strategy, partial(_run_spawned, trainer, entry_point), carries_generators=release.spawn_carries_generators
        )
    except BaseException as error:
        trainer.state.status, trainer.state.stage = type(trainer.state.status).INTERRUPTED, None
        if isinstance(error, KeyboardInterrupt) and release.returns_after_interrupt:
            return None
        raise
    trainer.state = outcome.state
    if outcome.weights is not None:
        model.load_state_dict(outcome.weights, strict=False)  # Layers that `setup` has made exist only in the ranks.
    trainer.callback_metrics.update(outcome.metrics)
    for saver, best in zip(trainer.checkpoint_callbacks, outcome.best_files, strict=False):
        vars(saver).update(best)
    queue = SimpleQueue[object]()
    for item in outcome.queued:
        queue.put(item)
    call_model(trainer, "get_from_queue", queue)
    return outcome.result
