"""Optional engines, and the extra that installs each."""

from __future__ import annotations

from importlib.util import find_spec

_PACKAGES = {"deepspeed": "deepspeed", "xla": "torch_xla"}


def check_engine_installed(name: str) -> None:
    """Raise if the strategy or class called `name` needs an engine that is not installed."""
    for extra, package in _PACKAGES.items():
        if extra in name.lower() and find_spec(package) is None:
            raise make_missing_error(f"{name} needs {package}, which is not installed", package, extra)


def make_missing_error(problem: str, package: str, extra: str) -> ModuleNotFoundError:
    """Return the error for an optional package, which names the extra that installs it."""
    advice = f'Install fabric-compat with its `{extra}` extra: `pip install ".[{extra}]"` in its checkout.'
    return ModuleNotFoundError(f"{problem}. {advice}", name=package)
