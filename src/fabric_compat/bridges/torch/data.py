"""The old signatures of `torch.utils.data`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabric_compat.bridges.table import bridge_call


@bridge_call(
    "torch.utils.data.sampler:Sampler.__init__",
    old="Sampler.__init__(data_source)",
    use="`super().__init__()`",
    when=lambda args, kwargs: len(args) + len(kwargs) == 2 and kwargs.keys() <= {"data_source"},
)
def drop_data_source(today: Callable[..., None], self: object, data_source: Any) -> None:
    today(self)
