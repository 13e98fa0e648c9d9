"""`install`, and the settings that it and `run` leave for every process of the job."""

from __future__ import annotations

import os
from dataclasses import replace

from fabric_compat import _settings
from fabric_compat._settings import Overrides, Switches
from fabric_compat.releases import Release, choose_release
from fabric_compat.runner._imports import provide_old_paths


def install(
    release: str | None = None,
    *,
    accelerator: str | None = None,
    strategy: str | None = None,
    devices: int | str | list[int] | None = None,
    num_nodes: int | None = None,
    precision: int | str | None = None,
    trust_checkpoints: bool = False,
    compile: bool = False,
    prefetch: bool = False,
) -> None:
    """Provide the old import paths in this process and its children, as `fabric-compat run` does.

    Call it before the old imports. The keywords replace what the program passes to the constructor; `compile` and
    `prefetch` turn those switches on for every `Lite`.
    """
    overrides = Overrides(accelerator, strategy, devices, num_nodes, precision)
    publish(
        choose_release(release).release, overrides, Switches(compile, prefetch), trust_checkpoints=trust_checkpoints
    )
    provide_old_paths()


def publish(release: Release, overrides: Overrides, switches: Switches, *, trust_checkpoints: bool) -> None:
    """Put the settings into the environment. Nothing changes if one of them is invalid."""
    from fabric_compat.translate._overrides import checked

    merged = replace(_settings.read_overrides(), **checked(overrides).given())
    _settings.write_switches(_settings.with_inherited(switches))
    os.environ[_settings.RELEASE_VARIABLE] = release.name
    _settings.write_overrides(merged)
    if trust_checkpoints:
        _settings.trust_checkpoints()
    _settings.provide_paths_to_children()
