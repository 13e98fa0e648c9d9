"""Prints one line of advice after a program has ended because of a package, a CUDA build or an old `save`.

Python keeps an uncaught error in `sys.last_value`, whichever `sys.excepthook` printed it. An exit handler reads it
there, so the traceback, the exit code and the program's own hook stay as they are.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType

from fabric_compat.config.project import escape
from fabric_compat.utils import patches
from fabric_compat.utils.package_names import HELD_DISTRIBUTIONS, LIGHTNING_PACKAGES

# No pin fixes an error in these packages. Their old names are either provided here or have their own error message.
_LIGHTNING = {"fabric_compat", *LIGHTNING_PACKAGES}
_CUDA_KERNEL = (
    "the program failed while compiling a CUDA kernel with torch.utils.cpp_extension. That needs an NVIDIA GPU, a CUDA "
    "build of torch, nvcc and ninja, and `--accelerator cpu` cannot stand in for them."
)
_PKG_RESOURCES = "setuptools no longer has pkg_resources. Run `pip install 'setuptools<81'` to get it back."
_ARRAY_AS_NUMBER = (
    "NumPy 2.4 no longer turns an array with one element into a number, as in `float(array)`. "
    "If that is the cause, run `pip install 'numpy<2.4'`, or write `array.item()`."
)
_OLD_SAVE = (
    "the program calls `Fabric.save(content, filepath)` as in Lightning 1.9, but Fabric 2 takes the path first. "
    "Run it with `--lightning 1.9`."
)


def advise_at_exit() -> None:
    """Register the handler. The first to be registered runs last, after those of the program."""
    # Hydra would otherwise catch the error and exit by itself, which leaves nothing to advise on.
    patches.CHILD_ENVIRONMENT.set_item(os.environ, "HYDRA_FULL_ERROR", os.environ.get("HYDRA_FULL_ERROR", "1"))
    patches.FAILURE_ADVICE.call_at_exit(_print_advice)


def _print_advice() -> None:
    error = getattr(sys, "last_value", None)
    # A prompt and pytest also leave errors there, which did not end the process.
    if not isinstance(error, Exception) or hasattr(sys, "ps1") or sys.stderr is None:
        return
    with suppress(Exception):  # A second traceback would hide the program's own.
        if _list_frames(error)[0].f_back is None and (advice := write_advice(error)):
            print(f"fabric-compat: {escape(advice)}", file=sys.stderr, flush=True)


def write_advice(error: BaseException) -> str | None:
    """Return the advice for an error or for its direct cause, or None if it is of another kind."""
    for cause in filter(None, (error, error.__cause__)):
        if isinstance(cause, TypeError) and str(cause).startswith("only 0-dimensional arrays can be converted"):
            return _ARRAY_AS_NUMBER
        frames = _list_frames(cause)
        if any(map(_compiles_cuda, frames)):
            return _CUDA_KERNEL
        if isinstance(cause, ModuleNotFoundError) and cause.name == "pkg_resources":
            return _PKG_RESOURCES
        if any(map(_saves_content_first, frames)):
            return _OLD_SAVE
        if module := _find_failed_package(cause, frames):
            return _describe_package(module, _list_frames(error))
        if module := _find_changed_package(cause, frames):
            return _describe_package(module, _list_frames(error), has_changed=True)
    return None


def _list_frames(error: BaseException) -> list[FrameType]:
    from traceback import walk_tb

    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _compiles_cuda(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.cpp_extension" and bool(
        frame.f_locals.get("with_cuda") or frame.f_locals.get("cuda_sources") or "_cuda_" in frame.f_code.co_name
    )


def _saves_content_first(frame: FrameType) -> bool:
    in_fabric = frame.f_globals.get("__name__") in ("lightning.fabric.fabric", "lightning_fabric.fabric")
    return in_fabric and frame.f_code.co_name == "save" and isinstance(frame.f_locals.get("path"), Mapping)


def _find_failed_package(error: BaseException, frames: list[FrameType]) -> str | None:
    """Return the top-level module of the third-party package that is missing or could not be imported."""
    installed = [
        (name, frame.f_code.co_name)
        for frame in frames
        if _is_installed(name := str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename)
    ]
    importing = [name for name, function in installed if function == "<module>"]
    if importing:  # torchmetrics imports whichever optional packages it finds, and is not to blame for them.
        return next((name for name in importing if name != "torchmetrics"), importing[0])
    if not isinstance(error, ImportError):
        return None
    if not error.name:
        return installed[-1][0] if installed and "fabric_compat" not in str(error) else None
    name = error.name.partition(".")[0]
    if name in _LIGHTNING or name in sys.stdlib_module_names:
        return None
    is_missing = isinstance(error, ModuleNotFoundError) and error.name == name
    return name if is_missing or _is_installed(name, getattr(sys.modules.get(name), "__file__", None) or "") else None


def _find_changed_package(error: BaseException, frames: list[FrameType]) -> str | None:
    """Return the top-level module of the third-party package that lacks a name or a keyword that the program uses."""
    owner = None
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        owner = error.obj.__name__
    elif isinstance(error, TypeError) and frames and "() got an unexpected keyword argument" in str(error):
        # The function was never entered, so only its name in the message leads to it.
        called = str(error).partition("(")[0].partition(".")[0]
        names = frames[-1].f_globals
        scopes = [names, *(vars(value) for value in names.values() if isinstance(value, ModuleType))]
        owner = next((getattr(scope[called], "__module__", None) for scope in scopes if called in scope), None)
    name = str(owner).partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None)
    return name if file and name not in HELD_DISTRIBUTIONS and _is_installed(name, file) else None


def _is_installed(name: str, file: str) -> bool:
    """Whether the file of a top-level module or package lies where pip installs, and not in the user's project."""
    path = Path(file)
    roots = [part.parent for part in (path, *path.parents) if name in (part.name, part.stem)]
    return name not in _LIGHTNING and any(
        root.name in ("site-packages", "dist-packages") or any(root.glob("*.dist-info")) for root in roots
    )


def _describe_package(module: str, frames: list[FrameType], has_changed: bool = False) -> str:
    import shlex
    from importlib import metadata

    from fabric_compat.config.packages import collect_requirements, guess_package
    from fabric_compat.config.project import format_path
    from fabric_compat.config.requirements import normalize_name

    scripts = [Path(frame.f_code.co_filename) for frame in frames if frame.f_globals.get("__name__") == "__main__"]
    scripts = [script.resolve() for script in scripts[:1] if script.is_file()]
    requirements, _ = collect_requirements([*(script.parent for script in scripts), Path.cwd()])
    names = [guess_package(module), *map(normalize_name, metadata.packages_distributions().get(module, []))]
    versions = [(name, found.version) for name in names for found in metadata.distributions(name=name)]
    if has_changed:
        problem = f"{' '.join(versions[0]) if versions else module} may have changed since the program was written"
    elif versions:
        problem = f"importing from {' '.join(versions[0])} failed"
    else:
        problem = f"importing {module} failed" if _can_find(module) else f"{names[0]} is not installed"
    requirement = next((requirements[name] for name in names if name in requirements), None)
    if requirement is None:
        wanted = "The project's files do not list it"
    elif requirement.pin.specifier:
        wanted = f"The project pins {requirement.pin}"
    else:
        wanted = f"The project lists it without a version in {format_path(requirement.pin.path)}:{requirement.pin.line}"
    if has_changed and not (requirement and requirement.pin.specifier):
        return f"{problem}. {wanted}. Install a version that is as old as the program."
    command = shlex.join(["fabric-compat", "doctor", *map(format_path, scripts)])
    return f"{problem}. {wanted}. Run `{command}` to see what to install."


def _can_find(module: str) -> bool:
    from importlib.util import find_spec

    return module in sys.modules or find_spec(module) is not None
