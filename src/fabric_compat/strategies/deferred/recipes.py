"""What a constructor did to its tensors on the meta device, and how to repeat that on a real device.

Operations are recorded for the memory that they write, so a change through a view or through `.data` is found too.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from fabric_compat.strategies.deferred.randomness import Draw
from fabric_compat.strategies.deferred.uninitialized import mark_uninitialized
from fabric_compat.strategies.shards import Window, make_full_window
from fabric_compat.utils.tree import leaves, map_tensors
from fabric_compat.utils.types import Args, Kwargs

# Returns a slice of a tensor that lies in a file.
Reader = Callable[[Window], Tensor]

_ATTRIBUTE = "_fabric_compat_recipes"
_clock = itertools.count()


class _Memory:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.size = dtype, 0
        self.writes: list[Step] = []


_memories: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()


class Recipe:
    """A tensor on the meta device, as a view of a memory whose writes are recorded."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.memory = _memories.setdefault(storage, _Memory(tensor.dtype))
        self.memory.size = max(self.memory.size, storage.nbytes())
        self.dtype, self.shape = tensor.dtype, tensor.shape
        self.stride, self.offset = tensor.stride(), tensor.storage_offset()

    @property
    def layout(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.stride, self.offset

    @property
    def reader(self) -> Reader | None:
        """The function that reads the tensor, if its last values are those of a file."""
        last = self.memory.writes[-1] if self.memory.writes else None
        return last.reader if last is not None and last.args and _is_view(last.args[0], self) else None


def _is_view(value: object, recipe: Recipe) -> bool:
    return isinstance(value, Recipe) and value.layout == recipe.layout


# For a tensor that was changed where nothing recorded it.
UNKNOWN = Recipe(torch.empty(0, device="meta"))


@dataclass(eq=False)
class Step:
    """One call, with a `Recipe` in place of each meta tensor."""

    function: Callable[..., object]
    args: Args
    kwargs: Kwargs
    # For each value that the call returns, its recipe if it is a tensor in new memory.
    results: Sequence[Recipe | None] = ()
    draw: Draw | None = None
    # Set if the call overwrites its first argument with values from a file.
    reader: Reader | None = None
    time: int = field(default_factory=lambda: next(_clock))
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)


def record_step(step: Step, written: Iterable[Recipe]) -> None:
    for recipe in (*written, *filter(None, step.results)):
        recipe.memory.writes.append(step)


def record_read(tensor: Tensor, reader: Reader) -> None:
    """Record that a meta tensor gets its values from a file. A rank can then read its own slice alone."""
    window, recipe = make_full_window(tensor.shape), Recipe(tensor)
    record_step(Step(lambda target: target.copy_(reader(window)), (recipe,), {}, reader=reader), [recipe])


def _list_steps(recipes: Sequence[Recipe]) -> list[Step]:
    """Return the steps on which the tensors depend, in their order."""
    found: set[Step] = set()
    waiting = [(recipe, next(_clock)) for recipe in recipes]
    while waiting:
        recipe, time = waiting.pop()
        for step in reversed([step for step in recipe.memory.writes if step.time < time]):
            if step not in found and step.reader is None:
                inputs = (value for value in leaves((step.args, step.kwargs)) if isinstance(value, Recipe))
                waiting += [(value, step.time) for value in inputs if value.memory is not recipe.memory]
            found.add(step)
            if step.reader is not None and _is_view(step.args[0], recipe):
                break
    return sorted(found, key=lambda step: step.time)


@contextmanager
def _use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Replay:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.storages: dict[_Memory, torch.UntypedStorage] = {}

    def get_tensor(self, recipe: Recipe) -> Tensor:
        if (memory := recipe.memory) not in self.storages:
            blank = torch.empty(memory.size // memory.dtype.itemsize, dtype=memory.dtype, device=self.device)
            self.storages[memory] = mark_uninitialized(blank).untyped_storage()
        empty = torch.empty(0, dtype=recipe.dtype, device=self.device)
        return empty.set_(self.storages[memory], recipe.offset, recipe.shape, recipe.stride)

    def run(self, step: Step) -> None:
        args, kwargs = apply_to_collection((step.args, step.kwargs), (Recipe, Tensor, torch.device), self._make_real)
        with _use_default_dtype(step.default_dtype), nullcontext() if step.draw is None else step.draw.repeat():
            results = list(leaves(step.function(*args, **kwargs)))
        for recipe, result in zip(step.results, results, strict=False):
            if recipe is not None and isinstance(result, Tensor):
                self.get_tensor(recipe).copy_(result)

    def _make_real(self, value: Recipe | Tensor | torch.device) -> Tensor | torch.device:
        if isinstance(value, Recipe):
            return self.get_tensor(value)
        return value.to(self.device) if isinstance(value, Tensor) else self.device


@torch.no_grad()
def replay(recipes: Sequence[Recipe], device: torch.device) -> list[Tensor]:
    """Return the values of the tensors. Random numbers come from the generators as they are now, unless the
    constructor has seeded them again after the draw.
    """
    steps = _list_steps(recipes)
    generators = [step.draw.stream.generator for step in steps if step.draw is not None]
    state = _Replay(generators[0].device if generators else device)
    for step in steps:
        state.run(step)
    return [state.get_tensor(recipe).to(device).contiguous() for recipe in recipes]


class _Entry(NamedTuple):
    recipe: Recipe
    tensor: Tensor
    version: int

    @property
    def is_current(self) -> bool:
        return self.recipe is not UNKNOWN and self.version == self.tensor._version


class _ModuleRecipes(dict[str, _Entry]):
    """The recipes of a module's tensors by name. Unlike a tensor's memory, they outlast `to(dtype)` and copying."""

    def __deepcopy__(self, memo: dict[int, object]) -> _ModuleRecipes:
        result = _ModuleRecipes()
        for name, entry in self.items():
            tensor = copy.deepcopy(entry.tensor, memo)
            result[name] = _Entry(entry.recipe if entry.is_current else UNKNOWN, tensor, tensor._version)
        return result

    def __reduce__(self) -> tuple[object, ...]:
        return dict, ()


def attach_recipes(module: nn.Module) -> None:
    """Note on a module what its own tensors are at the end of the recording."""
    tensors = {**module._parameters, **module._buffers}
    meta = {name: tensor for name, tensor in tensors.items() if tensor is not None and _is_recorded(tensor)}
    if meta:
        entries = {name: _Entry(Recipe(tensor), tensor, tensor._version) for name, tensor in meta.items()}
        vars(module)[_ATTRIBUTE] = _ModuleRecipes(entries)


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.is_meta and not nn.parameter.is_lazy(tensor) and tensor.untyped_storage() in _memories


def find_recipe(holders: Sequence[tuple[nn.Module, str]]) -> Recipe | None:
    """Return the recipe of the tensor that these modules keep under these names, or `None` if it was not recorded."""
    module, name = holders[0]
    tensor = module._parameters[name] if name in module._parameters else module._buffers[name]
    assert tensor is not None
    entries = [entry for owner, key in holders if (entry := vars(owner).get(_ATTRIBUTE, {}).get(key)) is not None]
    own = [entry for entry in entries if entry.tensor is tensor]
    if not all(entry.is_current for entry in own):
        return UNKNOWN
    if _is_recorded(tensor):
        return Recipe(tensor)
    # A cast keeps a parameter, but replaces a buffer.
    cast = [entry for entry in entries if not isinstance(tensor, nn.Parameter) and entry.tensor.dtype != tensor.dtype]
    found = (entry.recipe for entry in (*own, *cast) if entry.is_current and entry.recipe.shape == tensor.shape)
    return next(found, UNKNOWN if entries else None)


def replay_attributes(module: nn.Module, device: torch.device) -> None:
    """Give values to the meta tensors that a module keeps as plain attributes, which no strategy would find."""

    def make_real(tensor: Tensor) -> Tensor:
        is_constant = type(tensor) is Tensor and tensor.grad_fn is None and _is_recorded(tensor)
        return replay([Recipe(tensor)], device)[0].requires_grad_(tensor.requires_grad) if is_constant else tensor

    for name, value in list(vars(module).items()):
        is_plain = type(value) in (Tensor, list, tuple, dict) and name not in ("_parameters", "_buffers")
        if is_plain and any(type(leaf) is Tensor and leaf.is_meta for leaf in leaves(value)):
            vars(module)[name] = map_tensors(make_real, value)


def forget_recipes(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)
