"""Write and read one rank's two files: the bytes of its tensors, and an index with everything else."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import IO, Any, Literal

import torch
from torch import Tensor

from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit, DamagedCheckpointError, Receipt
from fabric_compat.checkpoint.store.shards import Offsets, fill, is_sharded
from fabric_compat.checkpoint.store.values import TensorRef, restore_kind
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
            reduce(lambda crc, block: zlib.crc32(block, crc), _split_into_blocks(self.tensor), 0)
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


def view_as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes in row-major order, which are a copy only if it is not contiguous."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _split_into_blocks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the tensor's bytes. They are views, not copies, if the tensor is contiguous and on the CPU."""
    if tensor.numel():
        data = view_as_bytes(tensor.cpu()).numpy().data
        yield from (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))


def write_payload(folder: CheckpointDirectory, number: int, token: str, rank: int, snapshot: Snapshot) -> Receipt:
    entries: list[dict[str, object]] = []
    size = 0

    def data(helper: ThreadPoolExecutor) -> Iterator[memoryview]:
        nonlocal size
        for piece in snapshot.pieces:
            start, crc = size, 0
            parts = (piece.tensor,) if piece.staged is None else piece.staged
            for block in chain.from_iterable(map(_split_into_blocks, parts)):
                summed = helper.submit(zlib.crc32, block, crc) if len(block) > 2**20 else None
                yield block
                size, crc = size + len(block), summed.result() if summed else zlib.crc32(block, crc)
            shape = list(piece.tensor.shape)
            entries.append({"key": piece.key, "offsets": piece.offsets, "shape": shape, "start": start, "crc": crc})

    with _ChecksumThread(1) as helper:
        folder.storage.write(folder.file(number, token, f"rank-{rank}.bin"), data(helper))
    index = json.dumps({"tree": snapshot.tree, "tensors": entries}).encode()
    folder.storage.write(folder.file(number, token, f"rank-{rank}.json"), [index])
    return Receipt(size, len(index), zlib.crc32(index))


class _ChecksumThread(ThreadPoolExecutor):
    """Computes a block's checksum while the block is being written."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().submit(*args, **kwargs)
        except RuntimeError:  # The interpreter is ending, while a save in the background goes on.
            return None


def _arrange_in_memory(tensor: Tensor, stored: TensorRef, like: object) -> Tensor:
    """Order the dimensions as `like` has them, or else as they were. Fused optimizers pair values by their address."""
    is_alike = isinstance(like, Tensor) and like.layout is torch.strided and not like.is_meta
    order = (
        like.dim_order() if isinstance(like, Tensor) and is_alike and like.shape == tensor.shape else stored.dim_order
    )
    if order is None or list(order) == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)


class Payload(ExitStack):
    """A committed checkpoint, opened by one rank. Everything that is read is checked against its checksum."""

    def __init__(self, folder: CheckpointDirectory, number: int, commit: Commit, rank: int) -> None:
        super().__init__()
        self._folder, self._number, self._commit, self._rank = folder, number, commit, rank
        self._entries: dict[int, dict[str, list[dict[str, object]]]] = {}
        self._files: dict[int, IO[bytes]] = {}
        self.tree: Json = self._read_index(rank)

    def _make_damage_error(self, what: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self._folder.path(self._number)} is damaged: {what}")

    def _path(self, name: str) -> str:
        return self._folder.file(self._number, self._commit.token, name)

    def _read_index(self, rank: int) -> Json:
        self._folder.check_sizes(self._number, self._commit, [rank])
        text = self._folder.storage.read(self._path(f"rank-{rank}.json"))
        if zlib.crc32(text) != self._commit.ranks[rank].index_crc:
            raise self._make_damage_error(f"rank-{rank}.json is not as it was written")
        index, by_key = json.loads(text), self._entries.setdefault(rank, {})
        for entry in index["tensors"]:
            by_key.setdefault(entry["key"], []).append(entry)
        tree: Json = index["tree"]
        return tree

    def _get_entries(self, rank: int, key: str) -> list[Json]:
        if rank not in self._entries:
            self._read_index(rank)
        return self._entries[rank].get(key, [])

    def _find_pieces(self, stored: TensorRef) -> dict[Offsets, tuple[int, Json]]:
        """Return this rank's own copy of a tensor, or else rank 0's, or else the shards of all ranks."""
        for rank in (self._rank, 0):
            for entry in self._get_entries(rank, stored.key):
                if entry["offsets"] is None and tuple(entry["shape"]) == stored.shape:
                    return {(0,) * len(stored.shape): (rank, entry)}
        found = (
            (rank, entry) for rank in range(len(self._commit.ranks)) for entry in self._get_entries(rank, stored.key)
        )
        shards = ((rank, entry) for rank, entry in found if entry["offsets"] is not None and 0 not in entry["shape"])
        return {tuple(entry["offsets"]): (rank, entry) for rank, entry in shards}

    def _read(self, rank: int, entry: Json, dtype: torch.dtype) -> Tensor:
        if rank not in self._files:
            self._files[rank] = self.enter_context(self._folder.storage.open(self._path(f"rank-{rank}.bin")))
        file: Any = self._files[rank]
        file.seek(entry["start"])
        tensor, crc = torch.empty(entry["shape"], dtype=dtype, device="cpu"), 0
        for block in _split_into_blocks(tensor):
            crc = zlib.crc32(block[: file.readinto(block)], crc)
        if crc != entry["crc"]:
            raise self._make_damage_error(f"{entry['key']} in rank-{rank}.bin is not as it was written")
        return tensor

    def value(self, stored: TensorRef, like: Any = None) -> object:
        """Read a tensor onto the CPU, or into the sharding of `like`."""
        pieces = self._find_pieces(stored)
        shapes = {offsets: tuple(entry["shape"]) for offsets, (_, entry) in pieces.items()}
        if sum(map(math.prod, shapes.values())) != math.prod(stored.shape):
            raise ValueError(f"{stored.key} was not the same tensor on all ranks when it was saved.")
        if is_sharded(like):
            target = torch.empty_like(like.detach(), dtype=stored.dtype)
        elif len(pieces) == 1:
            tensor = self._read(*next(iter(pieces.values())), stored.dtype)
            return restore_kind(_arrange_in_memory(tensor, stored, like), stored.kind)
        else:
            target = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        return fill(target, shapes, lambda offsets: self._read(*pieces[offsets], stored.dtype))
