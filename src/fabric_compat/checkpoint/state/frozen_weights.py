"""Leave frozen weights out of a checkpoint, and check on a restore that the program has built the same ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.checkpoint.state.layers import remove_wrappers
from fabric_compat.checkpoint.state.memory import is_writable
from fabric_compat.checkpoint.store.shards import is_sharded, list_local_pieces, list_pieces_to_save, select
from fabric_compat.checkpoint.store.values import FrozenRef
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.strategies.shards import Offsets, Shard, split_range
from fabric_compat.utils.types import StateDict

# By its place, each model with its `state_dict`.
Models = Mapping[str, tuple[Module, StateDict]]
_BLOCK_VALUES = 2**18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The checksum of each frozen weight when a checkpoint first saw its model, which is what a restarted program builds.
_CHECKSUMS_AT_START = cast("dict[Module, dict[str, int]]", WeakIdKeyDictionary())


def _make_factors(dim: int, start: int, size: int) -> Tensor:
    """Return an odd 64-bit number for each index along a dimension. Checkpoints depend on these very numbers."""
    mixed = (torch.arange(start + 1, start + size + 1, device="cpu") + (dim << 40)) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D | 1


def _sum_piece(offsets: Offsets, piece: Tensor, dtype: torch.dtype) -> int:
    """Sum the bits of the values, each multiplied by the factors of its indices.

    Unlike a CRC, the sums of a tensor's pieces add up to the same number however the tensor is split.
    """
    piece = piece if piece.is_cuda else piece.cpu()
    places = enumerate(zip(offsets, piece.shape, strict=True))
    factors = [_make_factors(dim, *place).to(piece.device) for dim, place in places]
    total, count = torch.zeros((), dtype=torch.int64, device=piece.device), piece.numel()
    for start in range(0, count, _BLOCK_VALUES):
        for box in split_range(piece.shape, start, min(start + _BLOCK_VALUES, count)):
            sums = select(piece, [0] * piece.ndim, box).to(dtype).view(_INTEGERS[dtype.itemsize])
            for along, at, size in reversed(list(zip(factors, *box, strict=True))):
                sums = (sums * along[at : at + size]).sum(-1)
            total += sums
    return int(total)


def compute_checksums(
    weights: Mapping[str, tuple[Tensor | Shard, torch.dtype]], coordinator: Coordinator
) -> dict[str, int]:
    """Return the checksum of each full weight, as it would be in the given type. Call this on all ranks."""
    own: dict[str, int] = {}

    def sum_own_pieces() -> dict[str, int]:
        for key, (weight, dtype) in weights.items():
            pieces = list_pieces_to_save(key, weight) if is_sharded(weight) else list_local_pieces(weight)
            own[key] = sum(_sum_piece(*piece, dtype) for piece in pieces)
        return {key: own[key] for key, (weight, _) in weights.items() if is_sharded(weight)}

    def add_up(shares: Sequence[Mapping[str, int]]) -> dict[str, int]:
        return {key: sum(share.get(key, 0) for share in shares) for key in set[str]().union(*shares)}

    totals = coordinator.gather_then(sum_own_pieces, add_up)
    return {key: totals.get(key, value) % 2**64 for key, value in own.items()}


def _compute_frozen_checksums(models: Models, coordinator: Coordinator) -> dict[str, dict[str, int]]:
    """Return the checksums by the place of each model. The ranks may have different models, so they meet only once."""

    def is_plain(value: object) -> bool:
        is_dense = isinstance(value, Shard) or (isinstance(value, Tensor) and is_writable(value))
        return is_dense and not value.dtype.is_complex  # type: ignore[attr-defined]

    def list_frozen(model: Module, state: StateDict) -> list[str]:
        weights = model.named_parameters(remove_duplicate=False)
        names = (remove_wrappers(name) for name, weight in weights if not weight.requires_grad)
        return [name for name in names if is_plain(state.get(name))]

    names = {place: list_frozen(*pair) for place, pair in models.items()}
    weights = {f"{place}{name}": state[name] for place, (_, state) in models.items() for name in names[place]}
    checksums = compute_checksums({key: (weight, weight.dtype) for key, weight in weights.items()}, coordinator)
    return {place: {name: checksums[f"{place}{name}"] for name in names[place]} for place in models}


def note_frozen_weights(models: Models, coordinator: Coordinator) -> None:
    """Remember the frozen weights that the program has built, before a restore can change them."""
    new = {place: pair for place, pair in models.items() if pair[0] not in _CHECKSUMS_AT_START}
    for place, checksums in _compute_frozen_checksums(new, coordinator).items():
        _CHECKSUMS_AT_START[new[place][0]] = checksums


def leave_out_frozen_weights(models: Models, coordinator: Coordinator, *, is_start_of_run: bool) -> None:
    """Replace by a `FrozenRef` each frozen weight that has not changed. A moving average is frozen too, but changes."""
    averages = set[str]() if is_start_of_run else _find_frozen_twins(models)
    for place, checksums in _compute_frozen_checksums(models, coordinator).items():
        model, state = models[place]
        at_start = _CHECKSUMS_AT_START.setdefault(model, {} if place in averages else checksums)
        for name, checksum in checksums.items():
            if at_start.get(name) == checksum:
                state[name] = FrozenRef(tuple(state[name].shape), state[name].dtype, checksum)


def _find_frozen_twins(models: Models) -> set[str]:
    """Return the frozen models with the shapes of a trained one. If first seen mid-run, they may have changed."""
    shapes = {
        place: [tuple(value.shape) for value in state.values() if isinstance(value, (Tensor, Shard)) and value.shape]
        for place, (_, state) in models.items()
    }
    trained = {
        place for place, (model, _) in models.items() if any(weight.requires_grad for weight in model.parameters())
    }
    return {place for place in models.keys() - trained if any(shapes[place] == shapes[other] for other in trained)}


def check_frozen_weights(frozen: Mapping[str, tuple[FrozenRef, Tensor | Shard]], coordinator: Coordinator) -> None:
    """Raise a `ValueError` on all ranks unless each live weight is the one that was left out."""
    checksums = compute_checksums({key: (live, saved.dtype) for key, (saved, live) in frozen.items()}, coordinator)

    def check() -> None:
        if others := [key for key, (saved, _) in frozen.items() if saved.checksum != checksums[key]]:
            raise ValueError(
                f"{len(others)} frozen weight(s), such as {others[0]}, differ from those that skip_frozen=True left "
                f"out of the checkpoint, which were {frozen[others[0]][0].dtype}. Load the same base weights before "
                "the restore, or build them with the same seed."
            )

    coordinator.run_on_all(check)
