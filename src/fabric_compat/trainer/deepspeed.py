"""Lightning's DeepSpeed strategy for the Trainer, also on the CPU and with its loss scaled at every stage."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabric_compat.internals import trainer_bases
from fabric_compat.strategies.deepspeed.gradients import ensure_loss_scaling
from fabric_compat.strategies.deepspeed.hardware import prepare_hardware
from fabric_compat.trainer.state import replace_helpers


class DeepSpeedStrategy(trainer_bases.DeepSpeedStrategy):
    def setup_environment(self) -> None:
        prepare_hardware(self.root_device.type)
        if self.root_device.type != "cpu":
            super().setup_environment()
            return
        # Lightning would reject the CPU, and DeepSpeed would look for an MPI job.
        ddp = next(base for base in type(self).__mro__ if base.__name__ == "DDPStrategy")
        vars(ddp)["setup_distributed"](self)
        self._init_deepspeed_distributed()

    def init_deepspeed(self) -> None:
        """Give the CPU an index meanwhile, because DeepSpeed takes a device without one for a single process."""
        devices = [torch.device(device.type, device.index or 0) for device in self.parallel_devices or ()]
        with replace_helpers(self, _parallel_devices=devices):
            super().init_deepspeed()

    def _auto_select_batch_size(self) -> int:
        """Return 1 for a loader that does not know its batch size. DeepSpeed uses it only to report its speed."""
        try:
            return super()._auto_select_batch_size() or 1
        except AttributeError:
            return 1

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        loss = ensure_loss_scaling(self.deepspeed_engine, closure_loss, kwargs.get("scale_wrt_gas", True))
        return super().backward(loss, optimizer, *args, **kwargs)
