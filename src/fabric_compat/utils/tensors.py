"""Read a tensor's bytes, and walk the graph that computed it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node


def view_as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes in row-major order, which are a copy only if it is not contiguous."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def walk_graph(first: Iterable[Node | None], stops: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield each node of autograd's graph once, from `first` towards the leaves, but not beyond one that `stops`."""
    waiting, seen = list(first), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not stops(node):
                waiting.extend(earlier for earlier, _ in node.next_functions)


def list_leaves(nodes: Iterable[object]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if hasattr(node, "variable"))
