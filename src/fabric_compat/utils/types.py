"""Types for values whose content only their owner knows."""

from __future__ import annotations

from typing import Any, Protocol

# What `state_dict()` returns, of a model, an optimizer or any other object.
StateDict = dict[str, Any]
# A JSON object or a TOML table.
Json = dict[str, Any]
# Keyword arguments that are passed on to a function of another library or of the user's program.
Kwargs = dict[str, Any]

# The positional arguments of such a function.
Args = tuple[Any, ...]


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


def is_stateful(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
