"""The table of bridges, which `run` applies, `check` reports and the manual lists.

Each library has a folder beside this file. The modules in it that have no leading underscore add rows with the
decorators below. They import their library only inside functions, so reading the table imports none. Code that needs
the library at its top level lives in a module with a leading underscore, which a bridge imports when it is used.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal, TypeVar

from fabric_compat.utils.types import Args, Kwargs

F = TypeVar("F", bound=Callable[..., object])
Kind = Literal["name", "module", "call", "result", "difference"]
Predicate = Callable[[Args, Kwargs], bool]
# What `migrate` writes instead. Code is `"module:name"`, or an expression with such names in braces. It takes the place
# of a removed name, or of the function of a call, or with `{arguments}` in it of the whole call. A name in our own
# package is copied into the project, and for a method it gets the object first. `".name"` renames an attribute.
# A removed module has `"module:"`, or a mapping with the code for each name, and under `"*"` the module of the rest.
# A call may have a mapping from old keywords to new ones, where `None` drops the argument.
Rewrite = str | Mapping[str, str | None] | None


@dataclass(frozen=True)
class Library:
    """A library that has bridges. Its warning codes start at `first_code`."""

    title: str
    folder: str
    first_code: int


# By the name under which each is imported.
LIBRARIES = {
    "torch": Library("torch", "torch", 610),
    "torchvision": Library("torchvision", "torchvision", 620),
    "torchmetrics": Library("torchmetrics", "torchmetrics", 630),
    "numpy": Library("NumPy", "numpy", 640),
    "PIL": Library("Pillow", "pillow", 650),
    "matplotlib": Library("matplotlib", "matplotlib", 660),
    "mpl_toolkits": Library("matplotlib", "matplotlib", 660),
    "yaml": Library("PyYAML", "pyyaml", 670),
    "transformers": Library("transformers", "transformers", 680),
}
STANDARD_LIBRARY = Library("The standard library", "stdlib", 690)
_USERS_FIRST_CODE = 600
_CODE_OFFSETS: Mapping[Kind, int] = {"name": 0, "module": 0, "call": 1, "result": 2, "difference": 3}
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


@dataclass(frozen=True, eq=False)
class Bridge:
    """One row of the table.

    `module` and `attribute` say where the bridge acts. The attribute is a name or `Class.name`, and is empty for a
    removed module. `old` and `use` are the old spelling and its replacement, as the warning prints them. `library` is
    `None` for a bridge that a user has registered.
    """

    kind: Kind
    module: str
    attribute: str
    old: str
    use: str
    function: Callable[..., object]
    library: Library | None
    when: Predicate | None = None
    checked: bool = True
    through: tuple[str, ...] = ()
    quiet: bool = False
    rewrite: Rewrite = None

    @property
    def path(self) -> str:
        return f"{self.module}.{self.attribute}" if self.attribute else self.module

    def format_code(self, kind: Kind | None = None) -> str:
        """Return the warning code, or the code that the same library has for another kind of bridge."""
        first = self.library.first_code if self.library else _USERS_FIRST_CODE
        return f"FC{first + _CODE_OFFSETS[kind or self.kind]}"


_ROWS: list[Bridge] = []
# The rows by the module whose import applies them. A removed module is an attribute of its parent too.
_ROWS_BY_MODULE: dict[str, list[Bridge]] = {}
# Called with each bridge that a user registers, because its module may be imported already.
listeners: list[Callable[[Bridge], None]] = []


def bridge_name(target: str, *, use: str, checked: bool = True, rewrite: Rewrite = None) -> Callable[[F], F]:
    """Decorate a function that returns the value of a removed name. It is called once, at the first use of the name.

    Args:
        target: `"module:name"`, or `"module:Class.name"` for a method or a property.
        use: The replacement, with code in backticks. It completes the sentence "Use ...".
        checked: Whether `check` reports the name. Turn it off for a method whose name other classes have too.
        rewrite: What `migrate` writes instead, as `"module:name"`. Without it, the name gets a TODO.

    Example::

        @bridge_name("scipy.misc:logsumexp", use="`scipy.special.logsumexp`")
        def logsumexp():
            from scipy.special import logsumexp

            return logsumexp
    """
    return _register("name", target, use, checked=checked, rewrite=rewrite)


def bridge_call(
    target: str, *, use: str, when: Predicate, old: str | None = None, checked: bool = True, rewrite: Rewrite = None
) -> Callable[[F], F]:
    """Decorate a function that takes over the calls which today's function or method no longer accepts.

    The decorated function gets today's function first, and then the arguments of the call.

    Args:
        target: `"module:function"` or `"module:Class.method"`, in the module that defines it.
        use: The replacement, with code in backticks. It completes the sentence "Use ...".
        when: Gets the call's `args` (with `self`) and `kwargs`, and returns whether this is an old call. It must be
            false for every call that works today. `check` calls it too, with a placeholder for each argument that is
            not a literal.
        old: The old spelling for the warning. The default is the target.
        checked: Whether `check` reports such calls.
        rewrite: What `migrate` does: a mapping from old keywords to new ones, where `None` drops the argument, or
            another function to call, as `"module:name"`. Without it, the call gets a TODO.

    Example::

        @bridge_call("sklearn.cluster:KMeans.__init__", use="no `n_jobs`", when=lambda args, kwargs: "n_jobs" in kwargs)
        def drop_n_jobs(today, self, *args, n_jobs, **kwargs):
            today(self, *args, **kwargs)
    """
    if not callable(when):
        raise TypeError(f"The bridge for {target!r} has when={when!r}. Pass a function of `args` and `kwargs`.")
    return _register("call", target, use, old, when, checked, rewrite=rewrite)


def bridge_module(module: str, *, use: str, rewrite: Rewrite = None) -> Callable[[F], F]:
    """Decorate a function that returns the contents of a removed module, as a dictionary or as another module."""
    return _register("module", module, use, rewrite=rewrite)


def bridge_result(
    target: str,
    *,
    use: str,
    when: Predicate | None = None,
    old: str | None = None,
    checked: bool = True,
    through: tuple[str, ...] = (),
    quiet: bool = False,
    rewrite: Rewrite = None,
) -> Callable[[F], F]:
    """Decorate a function that gives the old result of a call which still works, but gives another result today.

    It is called as for `bridge_call`, but only by the program's own code. A library that makes the call gets today's
    result, and the user is warned of the difference.

    Args:
        through: The prefixes of modules that only pass a call on, as `nn.Dropout` does. Their caller counts instead.
        quiet: Whether to give no warning, because the call does not show yet that any result will differ.
    """
    return _register("result", target, use, old, when, checked, through, quiet, rewrite)


def bridge_difference(
    target: str, *, use: str, when: Predicate | None = None, old: str | None = None, checked: bool = True
) -> None:
    """Warn of calls whose result has changed and cannot be restored."""
    _register("difference", target, use, old, when, checked)(lambda today, /, *args, **kwargs: today(*args, **kwargs))


def bridge_alias(target: str, successor: str) -> None:
    """Bridge a removed name that lives on unchanged as `successor`, which is `"module:name"` too."""
    spelling = successor.removeprefix("builtins:").replace(":", ".")
    rewrite = f".{successor.rpartition('.')[2]}" if "." in target.partition(":")[2] else successor
    bridge_name(target, use=f"`{spelling}`", rewrite=rewrite)(partial(import_target, successor))


def bridge_function(target: str, function: Callable[..., object], *, use: str, checked: bool = True) -> None:
    """Bridge a removed function or method with one of ours, which `migrate` copies into the project."""
    bridge_name(target, use=use, checked=checked, rewrite=f"{function.__module__}:{function.__name__}")(
        lambda: function
    )


def import_target(target: str) -> Any:
    """Import `"module:name"` or `"module:Class.name"`."""
    module, _, attribute = target.partition(":")
    value = import_module(module)
    for name in attribute.split("."):
        value = getattr(value, name)
    return value


def has_keyword(*names: str) -> Predicate:
    """Return a predicate for `when` that is true if the call passes one of these keywords."""
    return lambda args, kwargs: not kwargs.keys().isdisjoint(names)


def _register(
    kind: Kind,
    target: str,
    use: str,
    old: str | None = None,
    when: Predicate | None = None,
    checked: bool = True,
    through: tuple[str, ...] = (),
    quiet: bool = False,
    rewrite: Rewrite = None,
) -> Callable[[F], F]:
    pattern = _DOTTED if kind == "module" else f"{_DOTTED}:{_DOTTED}"
    if not (isinstance(target, str) and re.fullmatch(pattern, target)):
        raise ValueError(f'A bridge needs a target such as "numpy:float" or "package.module:Class.method": {target!r}.')
    module, _, attribute = target.partition(":")
    spelling = old or re.sub(r"\.__(init|new)__$", "(...)", target.replace(":", "."))

    def add(function: F) -> F:
        is_ours = str(getattr(getattr(function, "func", function), "__module__", "")).startswith(f"{__package__}.")
        library = _find_library(module) if is_ours else None
        bridge = Bridge(
            kind, module, attribute, spelling, use, function, library, when, checked, through, quiet, rewrite
        )
        _ROWS.append(bridge)
        for name in (module, module.rpartition(".")[0]) if kind == "module" else (module,):
            _ROWS_BY_MODULE.setdefault(name, []).append(bridge)
        for listener in () if library else listeners:
            listener(bridge)
        return function

    return add


@cache
def _load_library(library: Library) -> None:
    """Add a library's rows to the table."""
    for file in sorted(os.listdir(os.path.join(os.path.dirname(__file__), library.folder))):
        if file.endswith(".py") and not file.startswith(("_", ".")):
            import_module(f"{__package__}.{library.folder}.{file.removesuffix('.py')}")


def _find_library(module: str) -> Library:
    return LIBRARIES.get(module.partition(".")[0], STANDARD_LIBRARY)


def list_bridges_of(module: str) -> list[Bridge]:
    """Return the bridges that act in a module. Only the table of the module's own library is loaded."""
    if not module.startswith(f"{__package__}."):  # The import hook also asks about the table's own files.
        _load_library(_find_library(module))
    return _ROWS_BY_MODULE.get(module, [])


def list_bridges() -> list[Bridge]:
    """Return the whole table, with the users' bridges first."""
    for library in (*LIBRARIES.values(), STANDARD_LIBRARY):
        _load_library(library)
    return sorted(_ROWS, key=lambda bridge: (bridge.format_code(), bridge.old.lower()))


def count_bridges() -> int:
    """Return the number of rows so far. The table only ever grows."""
    return len(_ROWS)


@cache
def load_users_bridges(path: str) -> None:
    """Run a Python file that registers bridges."""
    import runpy

    runpy.run_path(path)
