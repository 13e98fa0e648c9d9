"""The names that transformers has removed or moved."""

from __future__ import annotations

from functools import partial

from fabric_compat.bridges.table import bridge_name, import_target

for _module in ("transformers", "transformers.optimization"):
    bridge_name(
        f"{_module}:AdamW",
        use="`torch.optim.AdamW` with `eps=1e-6` and `weight_decay=0.0` as defaults, whose steps differ slightly",
    )(partial(import_target, f"{__package__}._adamw:AdamW"))
