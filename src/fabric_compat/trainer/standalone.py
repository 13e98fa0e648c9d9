"""The old Trainer of `pytorch_lightning`."""

from pytorch_lightning import Trainer as TodaysTrainer

from fabric_compat.trainer._trainer import OldTrainer, prepare_class


class Trainer(OldTrainer, TodaysTrainer):
    """Lightning 2's Trainer with the arguments, hooks and numbers of the selected 1.x release."""


prepare_class(Trainer)
