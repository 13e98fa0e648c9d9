"""The arguments that the standard library has stopped accepting since Python 3.7.

Every process under `run` loads this file, so it imports nothing that is not imported already.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

from fabric_compat.bridges.table import bridge_call, has_keyword
from fabric_compat.bridges.versions import limit_to_python
from fabric_compat.utils.types import Args

# `check` reports none of these calls, because it knows neither the types of arguments nor whose method is called.


def _has_set(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    population = args[1] if len(args) > 1 else kwargs.get("population")
    return type(population) is not list and isinstance(population, Set) and not isinstance(population, Sequence)


@bridge_call(
    "random:Random.sample",
    old="random.sample(a_set, k)",
    use="`random.sample(tuple(a_set), k)`",
    when=limit_to_python((3, 11), _has_set),
    checked=False,
)
def sample_from_set(
    today: Callable[..., object], self: object, population: Set[object], *args: object, **kwargs: object
) -> object:
    return today(self, tuple(population), *args, **kwargs)


@bridge_call(
    "random:Random.shuffle",
    old="random.shuffle(x, random)",
    use="`random.Random(seed).shuffle(x)`, which gives another order",
    when=limit_to_python((3, 11), lambda args, kwargs: len(args) == 3 or "random" in kwargs),
    checked=False,
)
def shuffle_with_function(
    today: Callable[..., None], self: object, x: list[object], random: Callable[[], float] | None
) -> None:
    if random is None:
        today(self, x)
        return
    for last in range(len(x) - 1, 0, -1):
        chosen = int(random() * (last + 1))
        x[last], x[chosen] = x[chosen], x[last]


def _has_other_seed(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    seed = args[1] if len(args) > 1 else kwargs.get("a")
    return seed is not None and not isinstance(seed, (int, float, str, bytes, bytearray))


@bridge_call(
    "random:Random.seed",
    old="random.seed(numpy_integer_or_tuple)",
    use="`random.seed(hash(value) % 2**64)`, or `int(value)` for a NumPy integer that is not negative",
    when=limit_to_python((3, 11), _has_other_seed),
    checked=False,
)
def seed_with_hash(today: Callable[..., None], self: object, a: object, version: int = 2) -> None:
    today(self, hash(a) % 2**sys.hash_info.width, version)


def _has_float(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    if len(args) == 3 and type(args[1]) is type(args[2]) is int and not kwargs:  # This is the usual `randint`.
        return False
    return any(bound is not None and not hasattr(bound, "__index__") for bound in (*args[1:], *kwargs.values()))


# `randint` calls this method.
@bridge_call(
    "random:Random.randrange",
    old="random.randint(0, 10.0)",
    use="`int(...)` around the bounds of `randint` and `randrange`",
    when=limit_to_python((3, 12), _has_float),
    checked=False,
)
def convert_whole_floats(
    today: Callable[..., object], self: object, start: float, stop: float | None = None, step: float = 1
) -> object:
    for bound in (start, stop, step):
        if bound is not None and int(bound) != bound:
            raise ValueError(f"`randint` or `randrange` got a bound that is not whole ({bound!r}). Round it first.")
    return today(self, int(start)) if stop is None else today(self, int(start), int(stop), int(step))


# `json.load` and `json.loads` pass unknown keywords on to this class, so their usual calls stay untouched.
@bridge_call(
    "json.decoder:JSONDecoder.__init__",
    old="json.load(encoding=...)",
    use="`json.load` or `json.loads` without `encoding`, which Python 3 always ignored",
    when=has_keyword("encoding"),
    checked=False,
)
def drop_encoding(today: Callable[..., None], self: object, *, encoding: object, **kwargs: object) -> None:
    today(self, **kwargs)


def _has_unhashable_default(args: Args, kwargs: dict[str, object]) -> bool:
    """Return whether a field has a default that only Python 3.11 and later refuse, such as another dataclass."""
    if len(args) < 3 or not isinstance(args[0], type):
        return False
    default = vars(args[0]).get(args[1])
    default = default.default if isinstance(default, dataclasses.Field) else default
    if type(default).__hash__ is not None or isinstance(default, (list, dict, set)) or hasattr(default, "__get__"):
        return False
    return "ClassVar" not in str(args[2]) and "InitVar" not in str(args[2])


@bridge_call(
    "dataclasses:_get_field",
    old="dataclass_field: Config = Config()",
    use="`dataclasses.field(default_factory=Config)`, which gives each instance its own value",
    when=limit_to_python((3, 11), _has_unhashable_default),
    checked=False,
)
def allow_unhashable_default(today: Callable[..., object], cls: type, name: str, *args: object) -> object:
    """Hide the default while the field is checked. `dataclass` then puts the default back on the class."""
    declared = vars(cls)[name]
    field: Any = declared if isinstance(declared, dataclasses.Field) else dataclasses.field(default=declared)
    default, field.default = field.default, None
    setattr(cls, name, field)
    today(cls, name, *args)
    field.default = default
    return field
