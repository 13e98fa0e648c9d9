"""Read a committed checkpoint: whole tensors, or only this rank's parts, straight into their destinations."""

from __future__ import annotations

import json
import math
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BufferedIOBase
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit, DamagedCheckpointError
from fabric_compat.checkpoint.store.payload import split_into_blocks
from fabric_compat.checkpoint.store.shards import intersect, is_sharded, list_local_pieces, select
from fabric_compat.checkpoint.store.values import TensorRef, restore_kind
from fabric_compat.strategies.shards import Box, Shard, split_range
from fabric_compat.utils.types import Json

# Checking and copying hold this much at a time, in each thread.
_BLOCK_BYTES = 2**20
_MAX_THREADS = 4


class SavedPiece(NamedTuple):
    """The bytes of one box of a tensor, in the file of one rank."""

    rank: int
    start: int
    size: int
    crc: int
    key: str
    box: Box


class CheckpointReader(ExitStack):
    """A checkpoint, opened by one rank. `tree` holds all that this rank saved, apart from the bytes of tensors."""

    def __init__(self, folder: CheckpointDirectory, number: int, commit: Commit, rank: int) -> None:
        super().__init__()
        self._folder, self._number, self._commit, self._rank = folder, number, commit, rank
        self._entries: dict[int, dict[str, list[Json]]] = {}
        self._files: dict[int, BufferedIOBase] = {}
        self._lock = threading.Lock()
        self.tree: Json = self._read_index(rank)

    def open_rank(self, rank: int) -> CheckpointReader:
        """Return a reader of what another rank saved. It is closed with this one."""
        return self.enter_context(CheckpointReader(self._folder, self._number, self._commit, rank))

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

    def _list_pieces(self, stored: TensorRef) -> Iterator[SavedPiece]:
        """Yield this rank's own copy or shards of a tensor, then rank 0's, and then the shards of the other ranks."""
        for rank in dict.fromkeys((self._rank, 0, *range(len(self._commit.ranks)))):
            if rank not in self._entries:
                self._read_index(rank)
            for entry in self._entries[rank].get(stored.key, ()):
                shape, offsets = tuple(entry["shape"]), entry["offsets"]
                if offsets is not None or (shape == stored.shape and rank in (self._rank, 0)):
                    box = Box(tuple(offsets or [0] * len(shape)), shape)
                    size = math.prod(shape) * stored.dtype.itemsize
                    yield SavedPiece(rank, entry["start"], size, entry["crc"], stored.key, box)

    def list_own_pieces(self) -> list[SavedPiece]:
        """Return all that is in this rank's file. Each piece ends where the next begins."""
        entries = (entry for entries in self._entries[self._rank].values() for entry in entries)
        filled = sorted((entry for entry in entries if 0 not in entry["shape"]), key=lambda entry: entry["start"])
        stops = [*(entry["start"] for entry in filled[1:]), self._commit.ranks[self._rank].data_size]
        return [
            SavedPiece(self._rank, entry["start"], stop - entry["start"], entry["crc"], entry["key"], Box((), ()))
            for entry, stop in zip(filled, stops, strict=False)
        ]

    def find_pieces(self, stored: TensorRef, target: Tensor | Shard | None = None) -> list[SavedPiece]:
        """Return the saved pieces that `target` needs, or by default those of the full tensor."""
        wanted = [Box((0,) * len(stored.shape), stored.shape)]
        if target is not None:
            wanted = [Box(offsets, tuple(piece.shape)) for offsets, piece in list_local_pieces(target)]
        missing, pieces = sum(math.prod(box.shape) for box in wanted), self._list_pieces(stored)
        found: dict[Box, SavedPiece] = {}
        while missing > 0 and (piece := next(pieces, None)) is not None:
            common = sum(math.prod(intersect(piece.box, box).shape) for box in wanted)
            if common and piece.box not in found:
                found[piece.box], missing = piece, missing - common
        if missing:
            raise ValueError(f"{stored.key} was not the same tensor on all ranks when it was saved.")
        return list(found.values())

    def _read_bytes(self, piece: SavedPiece, position: int, block: memoryview) -> None:
        with self._lock:
            if piece.rank not in self._files:
                path = self._path(f"rank-{piece.rank}.bin")
                self._files[piece.rank] = cast("BufferedIOBase", self.enter_context(self._folder.storage.open(path)))
            file = self._files[piece.rank]
            file.seek(piece.start + position)
            if file.readinto(block) != len(block):
                raise self._make_damage_error(f"rank-{piece.rank}.bin ends within {piece.key}")

    def _read_and_check(self, piece: SavedPiece, blocks: Iterable[memoryview]) -> None:
        position = crc = 0
        for block in blocks:
            self._read_bytes(piece, position, block)
            position, crc = position + len(block), zlib.crc32(block, crc)
        if crc != piece.crc:
            raise self._make_damage_error(f"{piece.key} in rank-{piece.rank}.bin is not as it was written")

    def verify(self, pieces: Iterable[SavedPiece], on_checked: Callable[[int], object] = lambda size: None) -> None:
        """Compare pieces with their checksums, without keeping them. `on_checked` gets the size of each."""

        def check(share: Sequence[SavedPiece]) -> None:
            buffer = memoryview(bytearray(min(_BLOCK_BYTES, max((piece.size for piece in share), default=0))))
            for piece in share:
                starts = range(0, piece.size, _BLOCK_BYTES)
                self._read_and_check(piece, (buffer[: piece.size - start] for start in starts))
                on_checked(piece.size)

        ordered = sorted(set(pieces))
        # An object store reads ahead, which jumping between several threads' places would undo.
        count = min(_MAX_THREADS, os.cpu_count() or 1) if self._folder.storage.is_local else 1
        if min(count, len(ordered)) <= 1:
            check(ordered)
            return
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(check, (ordered[first::count] for first in range(count))))

    def read_into(self, stored: TensorRef, target: Tensor | Shard) -> None:
        """Copy this rank's part of a saved tensor into `target`. Call `verify` on its pieces first."""
        pieces = self.find_pieces(stored, target)
        for offsets, local in list_local_pieces(target):
            # XLA would compile a program for each part. Its `empty_like` gives no plain memory, even on the CPU.
            is_direct = local.is_cpu or local.is_cuda
            staged = local if is_direct else torch.empty(local.shape, dtype=local.dtype, device="cpu")
            for piece in pieces:
                if 0 not in (common := intersect(piece.box, Box(offsets, tuple(local.shape)))).shape:
                    self._copy_box(piece, stored.dtype, common, select(staged, offsets, common))
            local.copy_(staged)  # For the same tensor, this only tells autograd of the change.

    def _copy_box(self, piece: SavedPiece, dtype: torch.dtype, box: Box, target: Tensor) -> None:
        inside = Box(tuple(at - origin for at, origin in zip(box.offsets, piece.box.offsets, strict=True)), box.shape)
        strides = [math.prod(piece.box.shape[dim + 1 :]) for dim in range(len(box.shape))]
        first = sum(at * stride for at, stride in zip(inside.offsets, strides, strict=True))
        stop = first + sum((size - 1) * stride for size, stride in zip(box.shape, strides, strict=True)) + 1
        if stop - first == target.numel() and _has_plain_bytes(target, dtype):
            position = first * dtype.itemsize
            for block in split_into_blocks(target):
                self._read_bytes(piece, position, block)
                position += len(block)
            return
        buffer = torch.empty(min(stop - first, _BLOCK_BYTES // dtype.itemsize), dtype=dtype, device="cpu")
        for start in range(first, stop, len(buffer)):
            values = buffer[: stop - start]
            self._read_bytes(piece, start * dtype.itemsize, next(split_into_blocks(values)))
            parts = list(split_range(piece.box.shape, start, start + len(values)))
            for part, flat in zip(
                parts, values.split_with_sizes([math.prod(part.shape) for part in parts]), strict=True
            ):
                if 0 not in (common := intersect(part, inside)).shape:
                    select(target, inside.offsets, common).copy_(select(flat.view(part.shape), part.offsets, common))

    def read(self, stored: TensorRef, like: object = None) -> object:
        """Read and check a tensor. It is on the CPU, unless `like` is a DTensor, whose sharding it then has."""
        if isinstance(like, Tensor) and is_sharded(like):
            tensor = torch.empty_like(like.detach(), dtype=stored.dtype)
        else:
            tensor = allocate(stored, like, torch.device("cpu"))
        pieces = self.find_pieces(stored, tensor)
        if len(pieces) == 1 and not is_sharded(like) and tensor.is_contiguous():
            self._read_and_check(pieces[0], split_into_blocks(tensor))
        else:
            self.verify(pieces)
            self.read_into(stored, tensor)
        return restore_kind(tensor, stored.kind)


def _has_plain_bytes(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the tensor's memory is laid out as the file is."""
    is_lazy_view = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and not is_lazy_view


def allocate(stored: TensorRef, like: object, device: torch.device) -> Tensor:
    """Return an empty tensor whose dimensions lie in memory as those of `like`, or else as they did at the save.

    Fused optimizers pair values by their address.
    """
    order = stored.dim_order
    if isinstance(like, Tensor) and like.layout is torch.strided and not like.is_meta and like.shape == stored.shape:
        order = None if like.is_contiguous() else like.dim_order()
    if order is None:
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)
    return torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device=device)
