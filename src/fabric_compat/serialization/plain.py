"""Unpickle tensors and plain data under any pickle protocol. This module does not import Lightning."""

from __future__ import annotations

import pickle
from types import ModuleType
from typing import IO, Any

from fabric_compat.internals.torch import get_weights_only_globals

# Protocol 2, which torch writes, uses Python 2's names.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}


class RefusedGlobal(pickle.UnpicklingError):
    """A pickle names a class or a function that is not admitted. The arguments are the reason and any advice."""

    def __str__(self) -> str:
        return " ".join(self.args)


class PlainUnpickler(pickle.Unpickler):
    """Admits the names that torch's weights-only loader admits, but reads every pickle protocol."""

    def find_class(self, module: str, name: str) -> object:
        dotted = ".".join(rename_python_2(module, name))
        if (found := get_weights_only_globals().get(dotted)) is None:
            raise RefusedGlobal(f"it names {dotted}, and a bare `torch.load` admits only tensors and plain data.")
        return found


def rename_python_2(module: str, name: str) -> tuple[str, str]:
    """Return today's module and name for a global that a pickle names as Python 2 did."""
    return (_OLD_MODULES[module], _OLD_BUILTINS.get(name, name)) if module in _OLD_MODULES else (module, name)


def as_pickle_module(unpickler: type[pickle.Unpickler]) -> ModuleType:
    """Return what `torch.load` takes as `pickle_module`. Its oldest format calls `load` for the header."""

    def load(file: IO[bytes], **options: Any) -> Any:
        return unpickler(file, **options).load()

    module = ModuleType("fabric_compat_pickle")
    vars(module).update(Unpickler=unpickler, load=load)
    return module
