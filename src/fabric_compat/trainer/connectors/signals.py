"""SIGTERM ends an old Trainer's process, except under Slurm, where the job goes on until it is requeued."""

from __future__ import annotations

import signal
from types import FrameType

from fabric_compat.internals import trainer_bases


class SignalConnector(trainer_bases.SignalConnector):
    def register_signal_handlers(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        super().register_signal_handlers()
        requeues = getattr(self.trainer._accelerator_connector.cluster_environment, "auto_requeue", False)
        if handler is not None and not requeues:
            self._register_signal(signal.SIGTERM, handler)

    def _sigterm_notifier_fn(self, signum: int | signal.Signals, _: FrameType) -> None:
        """Do nothing. Lightning 2 would start a collective inside the signal handler."""
