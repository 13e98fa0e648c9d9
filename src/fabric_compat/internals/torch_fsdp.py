"""Private names of torch's `FullyShardedDataParallel`."""

from __future__ import annotations

from typing import Any

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("torch", needed_for="FSDP"):
    from torch.distributed.fsdp._common_utils import _is_fsdp_flattened
    from torch.distributed.fsdp._runtime_utils import _reshard

__all__ = ["_is_fsdp_flattened", "free_gathered_weights"]


def free_gathered_weights(unit: Any) -> None:
    """Free the full weights that stay gathered without a backward pass. The next forward pass would use them again."""
    if (
        (handle := unit._handle) is not None
        and hasattr(handle.flat_param, "_local_shard")
        and not handle.needs_unshard()
    ):
        _reshard(unit, handle, True)
