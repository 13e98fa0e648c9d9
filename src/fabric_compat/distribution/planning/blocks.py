"""Choose the blocks of a model, whose weights are gathered together over the data axis."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from fabric_compat.distribution._protocol import Block
from fabric_compat.utils.suggest import suggest_nearest

# A layer of an `nn.Sequential` with at least this many values is a block of its own.
LARGE_LAYER = 2**22
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def find_roots(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that can be called. A `ModuleList` or `ModuleDict` has no `forward` to hook."""
    if isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward:
        yield from (root for child in module.children() for root in find_roots(child))
    else:
        yield module


def choose_blocks(model: nn.Module, given: Sequence[Block] | None) -> tuple[str, ...]:
    """Return the names of the modules that `given` selects, or by default those of the model's repeated blocks."""
    if given is None:
        blocks = {block for root in find_roots(model) for block in _find_repeated_blocks(root, ())}
    else:
        selected = (module for block in given for module in _select_modules(model, block))
        blocks = {root for module in selected for root in find_roots(module)}
    return tuple(path for path, module in model.named_modules() if module in blocks)


def _find_repeated_blocks(module: nn.Module, named: Collection[str]) -> Iterator[nn.Module]:
    """Yield the outermost blocks. `named` has the classes that the transformers models around `module` call blocks."""
    named = {*named, *(getattr(module, "_no_split_modules", None) or ())}
    for child in module.children():
        inside = list(child.modules())
        if type(child).__name__ in named:
            yield child
        elif any(type(layer).__name__ in named or getattr(layer, "_no_split_modules", None) for layer in inside):
            yield from _find_repeated_blocks(child, named)
        elif (isinstance(module, nn.ModuleList) and not hasattr(module, "original")) or (
            isinstance(module, nn.Sequential) and _is_block_of_sequence(child, module)
        ):  # That one is a parametrization.
            yield from find_roots(child)
        else:
            yield from _find_repeated_blocks(child, named)


def _is_block_of_sequence(member: nn.Module, sequence: nn.Module) -> bool:
    """Return whether a member of an `nn.Sequential` is a large layer or a block, and not a stage with blocks in it."""
    inside = list(member.modules())[1:]
    if not inside:
        return sum(map(torch.numel, member.parameters())) >= LARGE_LAYER
    if isinstance(member, nn.Sequential):
        return len(inside) == len(list(member.children()))
    is_repeated = sum(type(other) is type(member) for other in sequence.children()) > 1
    return not any(isinstance(layer, _CONTAINERS if is_repeated else (*_CONTAINERS, nn.Sequential)) for layer in inside)


def _select_modules(model: nn.Module, block: Block) -> list[nn.Module]:
    if isinstance(block, type):
        return [module for module in model.modules() if isinstance(module, block)]
    return [module for path, module in model.named_modules() if type(module).__name__ == block or _ends(path, block)]


def _ends(path: str, pattern: str) -> bool:
    """Return whether the last segments of `path` match `pattern`, in which `*` stays within one segment."""
    wanted, segments = pattern.split("."), path.split(".")
    return len(segments) >= len(wanted) and all(map(fnmatchcase, segments[::-1], wanted[::-1]))


def list_used_blocks(model: nn.Module, given: Sequence[Block], used_before: Collection[object]) -> list[Block]:
    """Return the entries of `given` that select something. Raise for one that has selected nothing in any model."""
    used = [block for block in given if _select_modules(model, block)]
    for block in given:
        if block not in used and block not in used_before:
            classes = sorted({type(module).__name__ for module in model.modules()})
            hint = suggest_nearest(name := getattr(block, "__name__", block), classes)
            raise ValueError(
                f"blocks has {name!r}, which is no module of {type(model).__name__}. "
                f"{hint or 'Give a class, the name of one, or a pattern for names from `named_modules()`.'}"
            )
    return used
