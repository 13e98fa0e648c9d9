"""Private names of torch's `FullyShardedDataParallel`."""

from __future__ import annotations

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("torch", needed_for="FSDP"):
    from torch.distributed.fsdp._common_utils import _is_fsdp_flattened
    from torch.distributed.fsdp._runtime_utils import _reshard

__all__ = ["_is_fsdp_flattened", "_reshard"]
