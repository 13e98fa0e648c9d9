"""The names and modules that Python has removed since 3.7.

Every process under `run` loads this file, so it imports nothing that is not imported already.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_alias, bridge_function, bridge_module, bridge_name, import_target

if TYPE_CHECKING:
    from configparser import ConfigParser


for _name in (
    *("Callable", "Collection", "Container", "Generator", "Hashable", "ItemsView", "Iterable", "Iterator", "KeysView"),
    *("Mapping", "MutableMapping", "MutableSequence", "MutableSet", "Reversible", "Sequence", "Set", "Sized"),
    "ValuesView",
):
    bridge_alias(f"collections:{_name}", f"collections.abc:{_name}")

bridge_alias("base64:encodestring", "base64:encodebytes")
bridge_alias("base64:decodestring", "base64:decodebytes")
bridge_alias("configparser:SafeConfigParser", "configparser:ConfigParser")
bridge_alias("threading:Thread.isAlive", "threading:Thread.is_alive")


@bridge_name("time:clock", use="`time.process_time`, or `time.perf_counter` on Windows", rewrite="time:process_time")
def choose_clock() -> object:
    return import_target("time:perf_counter" if sys.platform == "win32" else "time:process_time")


def readfp(parser: ConfigParser, fp: Iterable[str], filename: str | None = None) -> None:
    parser.read_file(fp, source=filename)


bridge_function("configparser:RawConfigParser.readfp", readfp, use="`read_file`")


def gcd(a: object, b: int) -> object:
    """Return the greatest common divisor. Unlike `math.gcd`, this takes any numbers and keeps the sign of `b`."""
    while b:
        a, b = b, a % b
    return a


bridge_function("fractions:gcd", gcd, use="`math.gcd`, which is never negative")
bridge_name("inspect:getargspec", use="`inspect.getfullargspec`", rewrite=f"{__package__}._functions:getargspec")(
    lambda: import_target(f"{__package__}._functions:getargspec")
)


@bridge_module(
    "imp",
    use="`importlib`",
    rewrite={
        "load_source": f"{__package__}._functions:load_source",
        "new_module": "types:ModuleType",
        "reload": "importlib:reload",
    },
)
def build_imp() -> dict[str, object]:
    load_source = import_target(f"{__package__}._functions:load_source")
    return {"load_source": load_source, "new_module": ModuleType, "reload": import_target("importlib:reload")}


@bridge_module("pipes", use="`shlex.quote`", rewrite={"quote": "shlex:quote"})
def build_pipes() -> dict[str, object]:
    return {"quote": import_target("shlex:quote")}
