"""The argparse helpers of the Trainer and of data modules: one option for each argument of the constructor."""

from __future__ import annotations

import inspect
import typing
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from fabric_compat.config.releases import Release
from fabric_compat.config.trainer_arguments import Argument, list_arguments
from fabric_compat.utils.overriding import is_overridden

T = TypeVar("T")
_TRUTHS = dict.fromkeys(("y", "yes", "t", "true", "on", "1"), True) | dict.fromkeys(
    ("n", "no", "f", "false", "off", "0"), False
)


def str_to_bool_or_str(text: str) -> bool | str:
    return _TRUTHS.get(text.lower(), text)


def str_to_bool(text: str) -> bool:
    if isinstance(value := str_to_bool_or_str(text), str):
        raise ValueError(f"{text!r} is neither true nor false.")
    return value


def str_to_bool_or_int(text: str) -> bool | int | str:
    value = str_to_bool_or_str(text)
    return _read_int_or_text(value) if isinstance(value, str) else value


def _read_int_or_text(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _read_number(text: str) -> float:
    return float(text) if "." in text else int(text)


def _read_devices(text: str) -> int | str:
    return text if "," in text else int(text)


_READERS: Mapping[str, Callable[[str], object]] = {
    "str": str,
    "int": int,
    "float": float,
    "number": _read_number,
    "devices": _read_devices,
    "int or str": _read_int_or_text,
    "bool": str_to_bool,
    "bool or int": str_to_bool_or_int,
    "bool or str": str_to_bool_or_str,
}


def list_class_arguments(cls: type) -> Iterator[Argument]:
    """Yield the annotated arguments of a class's own constructor."""
    parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters
    for name, parameter in list(parameters.items())[1:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            members = typing.get_args(parameter.annotation) or (parameter.annotation,)
            kinds = [kind.__name__ for kind in (str, int, float, bool) if kind in members]
            yield Argument(name, "1.0", "1.9", parameter.default, _choose_kind(kinds))


def _choose_kind(kinds: list[str]) -> str:
    if "bool" in kinds:
        return next((f"bool or {other}" for other in ("int", "str") if other in kinds), "bool")
    return "number" if kinds == ["int", "float"] else next(iter(kinds), "")


def add_options(
    title: str, arguments: Iterable[Argument], parent: ArgumentParser, release: Release, use_argument_group: bool | None
) -> ArgumentParser:
    """Add an option for each argument, and return the parser that has them. Until 1.2 that was a new one."""
    is_group = not release.copies_argument_parser if use_argument_group is None else use_argument_group
    parser = parent if is_group else ArgumentParser(parents=[parent], add_help=False)
    add = parser.add_argument_group(title).add_argument if is_group else parser.add_argument
    for argument in arguments:
        if argument.kind:
            add_option = partial(add, nargs="?", const=True) if argument.kind.startswith("bool") else add
            is_required = argument.default is inspect.Parameter.empty
            add_option(
                f"--{argument.name}", type=_READERS[argument.kind], default=argument.default, required=is_required
            )
    return parser


def parse_options(source: ArgumentParser | Namespace, arguments: Iterable[Argument]) -> Namespace:
    """Return the options as a namespace, in which a switch that was given without a value is true."""
    values = vars(source.parse_args() if isinstance(source, ArgumentParser) else source)
    switches = {argument.name for argument in arguments if isinstance(argument.default, bool)}
    return Namespace(**{name: True if value is None and name in switches else value for name, value in values.items()})


def build_from_options(
    cls: Callable[..., T], names: Iterable[str], source: ArgumentParser | Namespace, /, **kwargs: object
) -> T:
    """Call `cls` with those of the options that are among `names`, and with `kwargs`, which win."""
    values = vars(source.parse_args() if isinstance(source, ArgumentParser) else source)
    return cls(**{name: values[name] for name in names if name in values} | kwargs)


def list_trainer_arguments(cls: type, release: Release) -> list[Argument]:
    """Return the release's arguments, and before them those that a subclass's constructor adds."""
    stock = list_arguments(release.name)
    own = list_class_arguments(cls) if is_overridden(cls, "__init__") else ()
    return [*(argument for argument in own if argument.name not in stock), *stock.values()]
