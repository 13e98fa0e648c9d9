"""Scripts written for 1.9's `lightning run model`. That command started the ranks, so they never call `launch`."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, ModuleType

from lightning.fabric.plugins.environments import TorchElasticEnvironment

from fabric_compat.bridges.callers import is_program_module
from fabric_compat.config.releases import Release
from fabric_compat.config.settings import Overrides, read_overrides
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.flags import OLD_PRECISIONS
from fabric_compat.translate.result import LegacyArguments
from fabric_compat.translate.spec import format_keywords, quote_keywords

_COMMAND_VARIABLE = "LT_CLI_USED"
# The arguments that the command passed in variables, each with the value that a script has if it passes none.
_DEFAULTS = {"accelerator": "auto", "strategy": "auto", "devices": "auto", "num_nodes": "1", "precision": "32-true"}
_SYNONYMS = {**OLD_PRECISIONS, "gpu": "cuda"}
_STARTING_CALLS = ("launch", "setup_environment", "init_process_group")


def was_started_by_command() -> bool:
    return os.environ.get(_COMMAND_VARIABLE, "0") not in ("", "0")


@contextmanager
def follow_old_command(
    arguments: LegacyArguments, release: Release, *, has_run: bool
) -> Iterator[tuple[LegacyArguments, bool]]:
    """Yield the arguments to build the Fabric from inside the block, and whether the script never launches."""
    if not release.has_run_model_command:
        yield arguments, False
        return
    overrides = read_overrides()
    arguments = _apply_command_variables(arguments, overrides)
    never_launches = not has_run and (was_started_by_command() or _script_never_launches())
    if never_launches:
        arguments = _take_devices_from_torchrun(arguments, overrides)
    with _hide_command_variables():
        yield arguments, never_launches


def _apply_command_variables(arguments: LegacyArguments, overrides: Overrides) -> LegacyArguments:
    """Put `LT_DEVICES` and the other variables in place of the script's arguments."""
    for name, default in _DEFAULTS.items():
        variable, own = f"LT_{name.upper()}", getattr(arguments, name)
        if variable not in os.environ or name in overrides.given():
            continue
        value = os.environ[variable]
        agrees = own is None or _SYNONYMS.get(str(own), str(own)) in (default, _SYNONYMS.get(value, value))
        if was_started_by_command() and not agrees:
            raise ValueError(
                f"The script passes {format_keywords(**{name: own})}, which conflicts with "
                f"{variable}={value} from the command "
                "that started it. Remove one of the two."
            )
        arguments = arguments.change(**{name: value})
    return arguments


@contextmanager
def _hide_command_variables() -> Iterator[None]:
    """Keep Fabric from reading the variables again, which would undo their translation and start the ranks early."""
    names = (_COMMAND_VARIABLE, *(f"LT_{name.upper()}" for name in _DEFAULTS))
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _take_devices_from_torchrun(arguments: LegacyArguments, overrides: Overrides) -> LegacyArguments:
    """Make torchrun's CPU processes one job, where each would otherwise train alone on all the samples."""
    is_unspecified = all(
        value is None for value in (arguments.devices, arguments.gpus, arguments.tpu_cores, overrides.devices)
    )
    is_on_cpu = (overrides.accelerator or arguments.accelerator) in (None, "cpu")
    if not (is_unspecified and is_on_cpu and arguments.strategy in (None, "ddp") and TorchElasticEnvironment.detect()):
        return arguments
    devices, world_size = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    if world_size == 1:
        return arguments
    shape = {"devices": devices, "num_nodes": world_size // devices}
    return arguments.change(Note("FC409", "devices=None", quote_keywords(**shape)), **shape)


def _script_never_launches() -> bool:
    """Return whether the source of the main script and of the callers in its package has no call that starts ranks.

    The program's modules that they import are searched for `launch` alone. Many projects carry an unused helper that
    calls `init_process_group`.
    """
    frames = [frame for frame in _list_frames() if _get_package(frame) != "fabric_compat"]
    packages = {"__main__", *map(_get_package, frames[:1])}
    files = {
        frame.f_code.co_filename: frame.f_globals
        for frame in frames
        if _get_package(frame) in packages or frame.f_globals.get("__name__") == "__main__"
    }
    sources = ["".join(linecache.getlines(path, names)) for path, names in files.items()]
    # Nothing is known of a script without source.
    if not all(sources) or any(_may_call(source, _STARTING_CALLS) for source in sources):
        return False
    imported = {path for names in files.values() for path in _list_imported_files(names)}
    return not any(_may_call("".join(linecache.getlines(path)), ("launch",)) for path in imported)


def _list_imported_files(names: dict[str, object]) -> Iterator[str]:
    """Yield the files of the program's own modules that these globals hold, or hold a function or class of."""
    for value in list(names.values()):
        is_defined = issubclass(type(value), (type, FunctionType))
        module = sys.modules.get(str(value.__module__)) if is_defined else value
        if issubclass(type(module), ModuleType):
            name, file = (str(vars(module).get(key) or "") for key in ("__name__", "__file__"))
            if file.endswith(".py") and is_program_module(name, file):
                yield file


def _list_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        # Above the script are only the tools that started it, such as a profiler.
        is_script = frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"
        frame = None if is_script else frame.f_back


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")).partition(".")[0]


def _may_call(source: str, functions: tuple[str, ...]) -> bool:
    if not any(name in source for name in functions):
        return False
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return True
    return any(getattr(node, "attr", getattr(node, "id", None)) in functions for node in nodes)
