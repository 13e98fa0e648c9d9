"""Pack any value into one byte tensor, which every backend can send. Tensors are not pickled and stay on the device."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Sequence

import torch
from torch import Tensor

from fabric_compat.utils.classes import is_dtensor

# Enough for a view of any dtype.
_ALIGNMENT = 16
# The dtype, and the type of the device.
Kind = tuple[torch.dtype, str]


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[Kind, list[Tensor]] = {}
        self._places: dict[int, tuple[int, int]] = {}

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_quantized:
            return None
        if is_dtensor(value):
            raise TypeError("it holds a DTensor; pass its `full_tensor()` or `to_local()`")
        if id(value) not in self._places:
            of_kind = self.tensors.setdefault(kind := (value.dtype, value.device.type), [])
            self._places[id(value)] = (list(self.tensors).index(kind), len(of_kind))
            of_kind.append(value)
        return self._places[id(value)]


class _Reader(pickle.Unpickler):
    tensors: list[list[Tensor]]

    def persistent_load(self, place: tuple[int, int]) -> Tensor:
        return self.tensors[place[0]][place[1]]


def pack(value: object, device: torch.device) -> Tensor:
    """Return one buffer: the length of a description, the description, and a block of tensors for each `Kind`."""
    writer = _Writer(file := io.BytesIO())
    writer.dump(value)
    shapes = {kind: [tuple(tensor.shape) for tensor in of_kind] for kind, of_kind in writer.tensors.items()}
    description = pickle.dumps((shapes, file.getvalue()))
    head = bytearray(len(description).to_bytes(_ALIGNMENT, "little") + description)
    blocks = [torch.frombuffer(head, dtype=torch.uint8).to(device)]
    with torch.no_grad():
        for of_kind in writer.tensors.values():
            flat = torch.cat([tensor.as_subclass(Tensor).reshape(-1) for tensor in of_kind]).to(device)
            blocks += [flat.view(torch.uint8)] if len(flat) else []
    return torch.cat([part for block in blocks for part in (block, block.new_zeros(-len(block) % _ALIGNMENT))])


def unpack(buffer: Tensor, device: torch.device) -> object:
    """Reverse `pack`. Tensors that were on the CPU return to the CPU, and all others are put on `device`."""
    end = _ALIGNMENT + int.from_bytes(_to_bytes(buffer[:_ALIGNMENT]), "little")
    shapes, pickled = pickle.loads(_to_bytes(buffer[_ALIGNMENT:end]))
    reader = _Reader(io.BytesIO(pickled))
    reader.tensors = []
    for (dtype, device_type), of_kind in shapes.items():
        start = end + -end % _ALIGNMENT
        end = start + dtype.itemsize * sum(map(math.prod, of_kind))
        flat = buffer[start:end].view(dtype).to(device if device.type == device_type else device_type)
        reader.tensors.append(_split_flat(flat, of_kind))
    return reader.load()


def _split_flat(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes])
    return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _to_bytes(buffer: Tensor) -> bytes:
    return buffer.cpu().numpy().tobytes()
