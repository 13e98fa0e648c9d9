"""The `AdamW` optimizer that transformers had until 4.49."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fabric_compat.utils.types import StateDict


class AdamW(torch.optim.Optimizer):
    """Adam with decoupled weight decay, with the update, the defaults and the state of the old class.

    `torch.optim.AdamW` gives other numbers. It adds `eps` after the bias correction, decays the weights before the
    update, and cannot turn the bias correction off.
    """

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        if lr < 0 or not eps >= 0:
            raise ValueError(f"AdamW got lr={lr} and eps={eps}. Pass values of 0 or more.")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"AdamW got betas={betas}. Pass values of at least 0 and below 1.")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias}
        )

    def step(self, closure: Callable[[], object] | None = None) -> Any:
        loss = closure() if closure is not None else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    # Autograd does not notice a change to `.data`, so a retained graph stays usable after the step.
                    _update_weight(param.data, param.grad.data, self.state[param], group)
        return loss


def _update_weight(weight: torch.Tensor, grad: torch.Tensor, state: StateDict, group: StateDict) -> None:
    if grad.is_sparse:
        raise RuntimeError("AdamW got a sparse gradient. Use `torch.optim.SparseAdam` for that parameter.")
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    lr, (beta1, beta2), step = group["lr"], group["betas"], state["step"]
    mean = state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
    mean_square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    step_size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["correct_bias"] else lr
    weight.addcdiv_(mean, mean_square.sqrt().add_(group["eps"]), value=-step_size)
    if group["weight_decay"] > 0:
        weight.add_(weight, alpha=-lr * group["weight_decay"])
