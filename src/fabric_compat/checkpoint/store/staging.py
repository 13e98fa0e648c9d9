"""Copy a snapshot to host memory, so that training can go on while a background save writes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fabric_compat.checkpoint.store.payload import Piece, Snapshot
from fabric_compat.utils.tensors import view_as_bytes

# torch rounds each pinned allocation up to a power of two, so tensors of GPUs share slabs of such a size.
_SLAB_BYTES = 2**25


class Staging:
    """Holds the copies. The memory is reused, because allocating it takes longer than filling it."""

    # `Checkpoint` objects that were pickled without this attribute get the default.
    _slabs: tuple[Tensor, ...] = ()

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}

    def copy_snapshot(self, snapshot: Snapshot) -> Snapshot:
        spare, self._copies = self._copies, {}
        with torch.inference_mode(False):
            self._allocate_slabs(sum(piece.tensor.nbytes for piece in snapshot.pieces if piece.tensor.is_cuda))
        room = list(reversed(self._slabs))
        pieces = (
            _copy_to_slabs(piece, room) if piece.tensor.is_cuda else self._copy_piece(piece, spare)
            for piece in snapshot.pieces
        )
        return replace(snapshot, pieces=tuple(pieces))

    def _allocate_slabs(self, total: int) -> None:
        sizes = [1 << (min(_SLAB_BYTES, total - start) - 1).bit_length() for start in range(0, total, _SLAB_BYTES)]
        kept = [slab for slab, size in zip(self._slabs, sizes, strict=False) if len(slab) >= size]
        new = (torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for size in sizes[len(kept) :])
        self._slabs = (*kept, *new)

    def _copy_piece(self, piece: Piece, spare: dict[str, Tensor]) -> Piece:
        tensor, name = piece.tensor, f"{piece.key}{piece.offsets}"
        copy = spare.pop(name, None)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            with torch.inference_mode(False):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._copies[name] = copy.copy_(tensor)
        return replace(piece, tensor=copy)


def _copy_to_slabs(piece: Piece, room: list[Tensor]) -> Piece:
    """Copy the piece into the free parts of slabs, which are taken from the end of `room`."""

    def copy_parts(rest: Tensor) -> Iterator[Tensor]:
        while len(rest):
            size = min(len(rest), len(free := room.pop()))
            if size < len(free):
                room.append(free[size:])
            yield free[:size].copy_(rest[:size])
            rest = rest[size:]

    shape_only = torch.empty_like(piece.tensor, device="meta")
    return replace(piece, tensor=shape_only, staged=tuple(copy_parts(view_as_bytes(piece.tensor))))
