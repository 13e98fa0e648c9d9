"""The settings of `run` and `install`. They are kept in environment variables, so that child processes inherit them."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from fabric_compat.utils import patches
from fabric_compat.utils.types import Kwargs

RELEASE_VARIABLE = "FABRIC_COMPAT_LIGHTNING"
OVERRIDES_VARIABLE = "FABRIC_COMPAT_OVERRIDES"
TRUST_VARIABLE = "FABRIC_COMPAT_TRUST_CHECKPOINTS"
SWITCHES_VARIABLE = "FABRIC_COMPAT_SWITCHES"
BRIDGES_VARIABLE = "FABRIC_COMPAT_BRIDGES"
# Set by `verify`: for both programs, and for the one that must do without the old import paths.
PROBE_VARIABLE = "FABRIC_COMPAT_PROBE"
PLAIN_VARIABLE = "FABRIC_COMPAT_PLAIN"
# Set by the probe of `verify` once it has seeded a program, for the processes that the program starts.
SEEDED_VARIABLE = "FABRIC_COMPAT_SEEDED"
# Set by users: how many seconds a rank waits for the others in a call that needs them all, and at the rendezvous
# before it reports which ranks are missing.
COLLECTIVE_TIMEOUT_VARIABLE = "FABRIC_COMPAT_COLLECTIVE_TIMEOUT"
RENDEZVOUS_REPORT_VARIABLE = "FABRIC_COMPAT_RENDEZVOUS_REPORT"
# Set by the process that launches ranks, so that they can find and watch it.
PARENT_VARIABLE = "FABRIC_COMPAT_PARENT"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "runner", "_startup")

# Whether this process has the old import paths.
paths_are_provided = False


def _set_variable(name: str, value: str) -> None:
    patches.CHILD_ENVIRONMENT.set_item(os.environ, name, value)


@dataclass(frozen=True)
class Overrides:
    """Constructor arguments that replace whatever the program hard-codes. `None` leaves one alone."""

    accelerator: str | None = None
    strategy: str | None = None
    devices: int | str | list[int] | None = None
    num_nodes: int | None = None
    precision: int | str | None = None

    def given(self) -> Kwargs:
        return {name: value for name, value in asdict(self).items() if value is not None}


def read_overrides() -> Overrides:
    text = os.environ.get(OVERRIDES_VARIABLE) or "{}"
    try:
        return Overrides(**json.loads(text))
    except (TypeError, ValueError):
        raise ValueError(
            f"{OVERRIDES_VARIABLE}={text!r} was not written by fabric-compat. Unset it and use the options of `run`."
        ) from None


def write_overrides(overrides: Overrides) -> None:
    if overrides.given():
        _set_variable(OVERRIDES_VARIABLE, json.dumps(overrides.given()))
    else:
        os.environ.pop(OVERRIDES_VARIABLE, None)


@dataclass(frozen=True)
class SpeedOptions:
    """The optional speed-ups that a program or `run` can turn on."""

    compile: bool = False
    prefetch: bool = False

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r} is a switch. Pass True or False.")


def add_inherited_options(options: SpeedOptions) -> SpeedOptions:
    """Return `options` together with those that `run` or `install` has turned on."""
    text = os.environ.get(SWITCHES_VARIABLE, "")
    if not set(text.split()) <= {field.name for field in fields(SpeedOptions)}:
        raise ValueError(
            f"{SWITCHES_VARIABLE}={text!r} was not written by fabric-compat. Unset it and use the options of `run`."
        )
    return SpeedOptions(**{name: is_on or name in text.split() for name, is_on in asdict(options).items()})


def write_speed_options(options: SpeedOptions) -> None:
    if names := [name for name, is_on in asdict(options).items() if is_on]:
        _set_variable(SWITCHES_VARIABLE, " ".join(names))


def read_bridge_files() -> list[str]:
    """Return the files that `run --bridges` was given."""
    files: list[str] = json.loads(os.environ.get(BRIDGES_VARIABLE) or "[]")
    return files


def add_bridge_files(files: Sequence[str]) -> None:
    if files:
        _set_variable(BRIDGES_VARIABLE, json.dumps([*read_bridge_files(), *files]))


def checkpoints_are_trusted() -> bool:
    return os.environ.get(TRUST_VARIABLE) == "1"


def read_global_seed() -> int:
    """Return the seed of `seed_everything`, or 0 if it has not been called."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def trust_checkpoints() -> None:
    _set_variable(TRUST_VARIABLE, "1")
    # torch's own switch, for programs that call torch.load themselves. An explicit weights_only=True still holds.
    _set_variable("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def provide_paths_to_children() -> None:
    """Make every Python process that starts from this environment install the old import paths."""
    _set_variable("PYTHONPATH", prepend_startup_folder(os.environ.get("PYTHONPATH")))


def renew_paths_for_children() -> None:
    """Provide the paths again before ranks start, in case the program has set PYTHONPATH for itself."""
    if paths_are_provided:
        provide_paths_to_children()


def prepend_startup_folder(python_path: str | None) -> str:
    # An empty entry stands for the current folder, so an empty variable must not become one.
    entries = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([_STARTUP_FOLDER, *(entry for entry in entries if entry != _STARTUP_FOLDER)])
