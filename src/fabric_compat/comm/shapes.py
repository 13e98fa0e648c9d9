"""Check shapes before `all_gather`, whose backends hang or return wrong values if they differ between ranks."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
import torch
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.comm.all_ranks import VALUE_LIMIT
from fabric_compat.comm.exchange import digest, exchange
from fabric_compat.comm.peers import Peers


def check_equal_shapes(data: object, peers: Peers) -> None:
    """Raise on every rank if shapes or dtypes differ. If all are equal, this only sums one number over the ranks."""
    if peers.size == 1:
        return
    own: list[str] = []
    apply_to_collection(data, (Tensor, np.ndarray, int, float), lambda tensor: own.append(_describe_shape(tensor)))
    checksum = digest(repr(own)) % VALUE_LIMIT
    if peers.sum_on_host(checksum, "`all_gather`", because="each adds a row") == checksum * peers.size:
        return
    for number, found in enumerate(zip_longest(*exchange(peers, own), fillvalue="missing"), 1):
        if odd := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
            raise RuntimeError(
                f"`all_gather` needs equal shapes and dtypes, but tensor {number} is {found[0]} on rank 0 and "
                f"{found[odd[0]]} on rank {odd[0]}. Use `gather_for_metrics`, which takes uneven sizes."
            )


def _describe_shape(value: object) -> str:
    tensor = convert_to_tensors(value, torch.device("cpu")) if not isinstance(value, Tensor) else value
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
