"""The functions that `inspect` and `imp` had."""

from __future__ import annotations

import inspect
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import NamedTuple


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[object, ...] | None


def getargspec(func: object) -> ArgSpec:
    spec = inspect.getfullargspec(func)
    if spec.kwonlyargs or spec.annotations:
        raise ValueError(f"{func!r} has keyword-only parameters or annotations. Use `inspect.getfullargspec`.")
    return ArgSpec(spec.args, spec.varargs, spec.varkw, spec.defaults)


def load_source(name: str, pathname: str) -> ModuleType:
    """Run a file as the module `name`. If a module of that name is imported already, the file runs inside it."""
    loader = SourceFileLoader(name, pathname)
    spec = spec_from_file_location(name, pathname, loader=loader)
    assert spec is not None
    is_new = name not in sys.modules
    module = sys.modules.setdefault(name, module_from_spec(spec))
    module.__file__, module.__loader__, module.__spec__ = pathname, loader, spec
    try:
        loader.exec_module(module)
    except BaseException:
        if is_new:
            sys.modules.pop(name, None)
        raise
    return sys.modules[name]
