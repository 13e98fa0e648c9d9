"""The functions of linear algebra that torch has replaced by stubs which raise an error."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fabric_compat.bridges.table import bridge_call

_REPLACEMENTS = {
    "symeig": '`torch.linalg.eigh(input, UPLO="U")`',
    "eig": "`torch.linalg.eig`, which returns complex tensors",
    "solve": "`torch.linalg.solve(A, B)`, with the arguments in this order",
    "lstsq": "`torch.linalg.lstsq(A, B)`, with the arguments in this order",
    "matrix_rank": "`torch.linalg.matrix_rank`",
    "qr": "`torch.linalg.qr`",
    "cholesky": "`torch.linalg.cholesky`",
}
_METHODS = ("symeig", "eig", "solve", "lstsq")
# torch 2.9 still has these. Their stubs are in a private module, so bridging them there leaves the real ones alone.
_REMOVED_LATE = ("qr", "cholesky")


def call_old_function(name: str, today: Callable[..., object], *args: object, **kwargs: object) -> object:
    from fabric_compat.bridges.torch import _linalg

    return getattr(_linalg, name)(*args, **kwargs)


for _name, _use in _REPLACEMENTS.items():
    _add = partial(
        bridge_call,
        old=f"torch.{_name}",
        use=_use,
        when=lambda args, kwargs: True,
        rewrite=f"{__package__}._linalg:{_name}",
    )
    _function = partial(call_old_function, _name)
    _add(f"torch._linalg_utils:{_name}" if _name in _REMOVED_LATE else f"torch:{_name}")(_function)
    if _name in _METHODS:
        _add(f"torch:Tensor.{_name}", checked=False)(_function)
