"""Take a snapshot of the program's state: its JSON tree, and the tensors that this rank writes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from fabric_compat.checkpoint.state.adapters import (
    StateAdapter,
)
from fabric_compat.checkpoint.state.freezing import describe_freezing
from fabric_compat.checkpoint.state.tree import Branch, Leaf, Node, list_modules
from fabric_compat.checkpoint.store.payload import Piece, Snapshot
from fabric_compat.checkpoint.store.shards import is_sharded, list_pieces_to_save
from fabric_compat.checkpoint.store.values import encode_value
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.strategies.shards import Shard
from fabric_compat.utils import rng

# Each rank keeps its own copy of a tensor up to this size, such as a running loss or the statistics of a batch norm.
SMALL_BYTES = 2**14


def take_snapshot(trees: Mapping[str, Branch], states: Mapping[str, object]) -> Snapshot:
    """Encode the trees. `states` is the result of `collect_states`."""
    encoder = _Encoder(states)
    tree = {name: encoder.encode(branch, name == "side") for name, branch in trees.items()}
    tree["random"] = encoder.encode(Leaf(rng.get_states(rng.get_process_generators()), "random"), True)
    tree["freezing"] = {module.place: describe_freezing(module.target) for module in list_modules(trees)}
    if (shards := get_data_shards()) is not None:
        tree["data_shards"] = shards
    return Snapshot(tree, tuple(encoder.pieces))


class _Encoder:
    """Turns nodes into JSON data and collects their tensors.

    A recursive closure would be a reference cycle, and would keep those tensors until the next garbage collection.
    """

    def __init__(self, states: Mapping[str, object]) -> None:
        self._states = states
        self.pieces: list[Piece] = []

    def encode(self, node: Node, is_per_rank: bool) -> object:
        keep = partial(self._keep, node, is_per_rank)
        if not isinstance(node, Branch):
            value = self._states[node.place] if isinstance(node, StateAdapter) else node.target
            return encode_value(value, node.place, keep)
        children = {key: self.encode(child, is_per_rank) for key, child in node.children.items()}
        if isinstance(node.target, (list, tuple)):
            items = list(children.values())
            return items if isinstance(node.target, list) else {"type": "tuple", "value": items}
        pairs = [[encode_value(key, node.place, keep), child] for key, child in children.items()]
        return {"type": "dict", "value": pairs, "versions": None}

    def _keep(self, node: Node, is_per_rank: bool, key: str, tensor: Tensor | Shard) -> None:
        if isinstance(tensor, Shard) or is_sharded(tensor):
            self.pieces.extend(Piece(key, piece, offsets) for offsets, piece in list_pieces_to_save(key, tensor))
        elif is_per_rank or getattr(node, "is_per_rank", False) or tensor.nbytes <= SMALL_BYTES:
            self.pieces.append(Piece(key, tensor))
        else:
            self.pieces.append(Piece(key, tensor, sharing="if equal" if isinstance(node, Leaf) else "if shaped alike"))


def drop_tensors_of_rank_zero(snapshot: Snapshot, coordinator: Coordinator) -> Snapshot:
    """Leave to rank 0 the tensors that it has too."""
    if coordinator.size == 1:
        return snapshot
    own = coordinator.run_on_all(snapshot.signatures)
    first = coordinator.run_on_rank_zero(lambda: own)
    return snapshot.without({key for key, value in own.items() if coordinator.rank and first.get(key) == value})
