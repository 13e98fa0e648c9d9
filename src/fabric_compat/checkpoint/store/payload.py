"""Write one rank's two files: the bytes of its tensors, and an index with everything else."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Literal

from torch import Tensor

from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Receipt
from fabric_compat.checkpoint.store.storage import HelperThread
from fabric_compat.strategies.shards import Offsets
from fabric_compat.utils.tensors import view_as_bytes
from fabric_compat.utils.types import Json

_BLOCK_BYTES = 2**25


@dataclass(frozen=True)
class Piece:
    key: str
    tensor: Tensor
    # Where it lies in a sharded tensor.
    offsets: Offsets | None = None
    # When this rank may leave the tensor to rank 0. A module's weights are kept equal by the strategy.
    sharing: Literal["never", "if equal", "if shaped alike"] = "never"
    # The bytes, if a background save has copied them in parts. `tensor` then only gives the shape.
    staged: tuple[Tensor, ...] | None = None

    def signature(self) -> tuple[object, ...]:
        crc = (
            reduce(lambda crc, block: zlib.crc32(block, crc), split_into_blocks(self.tensor), 0)
            if self.sharing == "if equal"
            else 0
        )
        return self.key, tuple(self.tensor.shape), str(self.tensor.dtype), crc


@dataclass(frozen=True)
class Snapshot:
    tree: Json
    pieces: tuple[Piece, ...]

    def signatures(self) -> dict[str, tuple[object, ...]]:
        return {piece.key: piece.signature() for piece in self.pieces if piece.sharing != "never"}

    def without(self, keys: Collection[str]) -> Snapshot:
        return replace(self, pieces=tuple(piece for piece in self.pieces if piece.key not in keys))


def split_into_blocks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the tensor's bytes. They are views, not copies, if the tensor is contiguous and on the CPU."""
    if tensor.numel():
        data = view_as_bytes(tensor.cpu()).numpy().data
        yield from (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))


def write_payload(folder: CheckpointDirectory, number: int, token: str, rank: int, snapshot: Snapshot) -> Receipt:
    entries: list[dict[str, object]] = []
    size = 0

    def data(helper: HelperThread) -> Iterator[memoryview]:
        nonlocal size
        for piece in snapshot.pieces:
            start, crc = size, 0
            parts = (piece.tensor,) if piece.staged is None else piece.staged
            for block in chain.from_iterable(map(split_into_blocks, parts)):
                # The checksum is computed while the block is being written.
                summed = helper.try_to_start(partial(zlib.crc32, block, crc)) if len(block) > 2**20 else None
                yield block
                size, crc = size + len(block), summed.result() if summed else zlib.crc32(block, crc)
            shape = list(piece.tensor.shape)
            entries.append({"key": piece.key, "offsets": piece.offsets, "shape": shape, "start": start, "crc": crc})

    with HelperThread() as helper:
        folder.storage.write(folder.file(number, token, f"rank-{rank}.bin"), data(helper))
    index = json.dumps({"tree": snapshot.tree, "tensors": entries}).encode()
    folder.storage.write(folder.file(number, token, f"rank-{rank}.json"), [index])
    return Receipt(size, len(index), zlib.crc32(index))
