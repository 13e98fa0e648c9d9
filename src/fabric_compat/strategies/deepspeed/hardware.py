"""Make sure that DeepSpeed runs on the hardware that the strategy has chosen."""

from __future__ import annotations

import os

from fabric_compat.utils import patches


def keep_deepspeed_on_cpu() -> None:
    """Call this before DeepSpeed is imported. On import, it would choose a GPU if there is one."""
    patches.ENGINE_VARIABLES.set_default(os.environ, "DS_ACCELERATOR", "cpu")


def prepare_hardware(hardware: str) -> None:
    """Raise if DeepSpeed was imported for other hardware. On the CPU, switch off an operator that it would compile."""
    import deepspeed

    if hardware != (theirs := deepspeed.get_accelerator().device_name()):
        raise RuntimeError(f"DeepSpeed was imported for {theirs}, not {hardware}. Set DS_ACCELERATOR={hardware}.")
    if hardware == "cpu":
        # Only inference uses it, and compiling it takes minutes.
        patches.DEEPSPEED_CPU_OPERATOR.set_item(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
