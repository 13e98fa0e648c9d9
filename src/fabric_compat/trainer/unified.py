"""The old Trainer of `lightning.pytorch`."""

from lightning.pytorch import Trainer as TodaysTrainer

from fabric_compat.trainer._trainer import OldTrainer, prepare_class


class Trainer(OldTrainer, TodaysTrainer):  # type: ignore[misc]
    """Lightning 2's Trainer with the arguments, hooks and numbers of the selected 1.x release."""


prepare_class(Trainer)
