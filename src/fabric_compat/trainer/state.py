"""What an old Trainer keeps beside Lightning's own state."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fabric_compat.config.releases import RELEASES, Release, choose_release
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.utils import patches
from fabric_compat.utils.classes import combine_classes
from fabric_compat.utils.types import Kwargs

# What each optimizer's `training_step` returned for one batch, or `None` if it was not called or returned nothing.
BatchOutputs = list[Kwargs | None]


class RunningLoss:
    """The latest losses, whose mean the progress bar showed. They stay on their device until they are read."""

    def __init__(self) -> None:
        self.losses: deque[Tensor] = deque(maxlen=20)

    def last(self) -> Tensor | None:
        return self.losses[-1] if self.losses else None

    def mean(self) -> Tensor | None:
        return torch.stack([loss.float().mean() for loss in self.losses]).mean() if self.losses else None


@dataclass
class OldState:
    """The state is kept off the Trainer itself, where a program may use any name."""

    release: Release
    package: TrainerPackage
    # The removed arguments that the program passed with a value that asks for something.
    removed: Kwargs
    # The arguments as the program passed them.
    given: Kwargs
    frequencies: list[int] = field(default_factory=list)
    # Whether `configure_optimizers` returned a list of dictionaries, which pairs each scheduler with its optimizer.
    has_paired_schedulers: bool = False
    # Whether an earlier `fit` was stopped by `should_stop`, which Lightning 2 resets.
    was_stopped: bool = False
    # The path and `weights_only` of a checkpoint that is restored later than Lightning 2 would.
    deferred_restore: tuple[str, bool | None] | None = None
    optimizer_idx: int = 0
    # Whether the current optimizer's `training_step` has returned a loss.
    has_loss: bool = False
    batch_outputs: BatchOutputs = field(default_factory=list)
    # The outputs of this epoch's batches, or `None` if no hook wants them.
    epoch_outputs: list[BatchOutputs] | None = None
    # For each loader, the outputs of the running evaluation, or `None` if no hook wants them.
    evaluation_outputs: list[list[object]] | None = None
    running_loss: RunningLoss = field(default_factory=RunningLoss)


def find_state(trainer: object) -> OldState | None:
    """Return the state of an old Trainer, or `None` for any other object."""
    return getattr(trainer, "_old_state", None)


def get_state(trainer: object) -> OldState:
    state: OldState = vars(trainer)["_old_state"]
    return state


def choose_trainer_release() -> Release:
    """Return the selected release, or 1.9 if a later `install` has selected one without an old Trainer."""
    release = choose_release().release
    return release if release.has_old_trainer else RELEASES["1.9"]


def mix_in(mixin: type, part: object) -> None:
    """Give one of Lightning's objects the methods of `mixin`, in front of its own."""
    if not isinstance(part, mixin):
        stock: type = type(part)
        part.__class__ = combine_classes(mixin, stock)


@contextmanager
def replace_helpers(owner: object, **helpers: object) -> Iterator[None]:
    """Replace attributes of one of Lightning's modules or objects for the length of the block."""
    with patches.TRAINER_HELPERS.temporarily():
        for name, helper in helpers.items():
            patches.TRAINER_HELPERS.set_attribute(owner, name, helper)
        yield
