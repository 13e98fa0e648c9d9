"""Tell the user's program from installed packages, so that bridges never change what libraries do for each other."""

from __future__ import annotations

import dis
import os
import sys
from functools import cache
from types import FrameType

from fabric_compat.bridges.table import LIBRARIES
from fabric_compat.utils.package_names import INSTALLED_PACKAGES

# These count as installed wherever their files are, as after `pip install --editable` or `--target`.
_LIBRARY_PACKAGES = {*LIBRARIES, "deepspeed", "fabric_compat", *INSTALLED_PACKAGES}
# These look up names that the program gave them in a configuration, a pickle or its source.
_NAME_LOADERS = ("hydra.", "jsonargparse.", "pickle", "torch.serialization", "torch._dynamo.variables.", "torch.jit.")
_OUR_LOADER = "fabric_compat.serialization.unpickling"
_IMPORTS = {"IMPORT_NAME", "IMPORT_FROM", "IMPORT_STAR", "CALL_INTRINSIC_1"}
_DIRECT_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", *_IMPORTS}
_CATCHING = {"AttributeError", "ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def is_program(frame: FrameType) -> bool:
    """Return whether the frame runs the user's own code, and not an installed package or the standard library."""
    return is_program_module(get_module_name(frame), frame.f_code.co_filename)


def is_program_module(name: str, file: str) -> bool:
    """Return whether the module with this name and file is the user's own code."""
    package = name.partition(".")[0]
    if package in _LIBRARY_PACKAGES:
        return False
    if package == "__main__" or not _is_installed(file):
        return True
    # The package of `run -m package.train` is the program, even if it is installed.
    return package == str(getattr(sys.modules.get("__main__"), "__package__", "")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Return whether the frame belongs to Lightning, to an engine or to a library that has bridges."""
    return get_module_name(frame).partition(".")[0] in _LIBRARY_PACKAGES


@cache
def _is_installed(file: str) -> bool:
    folders = file.split(os.sep)
    in_standard_library = file.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen "))
    return in_standard_library or "site-packages" in folders or "dist-packages" in folders


def get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def get_instruction(frame: FrameType) -> str:
    """Return the name of the bytecode instruction that the frame is running."""
    operations = frame.f_code.co_code[frame.f_lasti :: 2]
    return next(dis.opname[operation] for operation in operations if operation != dis.EXTENDED_ARG)


def may_read(frame: FrameType, name: str) -> bool:
    """Return whether the code in the frame gets a removed name.

    The program always does. An installed package does only where it would fail otherwise, which means that it is old
    itself. A package that asks with `hasattr` or `getattr`, or inside `try`, learns that the name is gone.
    """
    if is_program(frame):
        return True
    if get_instruction(frame) in _DIRECT_READS:
        return frame.f_lineno not in _find_guarded_lines(frame.f_code.co_filename)
    if frame.f_code.co_name == "get_np_to_tnp_map":  # torch.compile probes NumPy for all the names that it ever had.
        return False
    return get_module_name(frame).startswith((*_NAME_LOADERS, _OUR_LOADER)) and name not in frame.f_code.co_consts


@cache
def _find_guarded_lines(file: str) -> frozenset[int]:
    """Return the lines of a file on which a missing attribute or module is caught by `try` or `suppress`."""
    import ast
    import linecache

    def names_a_catching_error(node: ast.AST | None) -> bool:
        return node is None or any(isinstance(part, ast.Name) and part.id in _CATCHING for part in ast.walk(node))

    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            is_guard = any(names_a_catching_error(handler.type) for handler in node.handlers)
        elif isinstance(node, ast.With):
            is_guard = any(names_a_catching_error(item.context_expr) for item in node.items)
        else:
            continue
        if is_guard:
            lines.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return frozenset(lines)


def find_importer(frame: FrameType) -> FrameType:
    """Return the frame that asked for the import which `frame` is carrying out."""
    while frame.f_back and get_module_name(frame).startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame


def find_program(frame: FrameType) -> FrameType:
    """Return the nearest frame of the program at or above `frame`, or `frame` itself if there is none."""
    candidate: FrameType | None = frame
    while candidate is not None and not is_program(candidate):
        candidate = candidate.f_back
    return candidate or frame
