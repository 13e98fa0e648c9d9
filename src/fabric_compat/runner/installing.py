"""`install`, and the settings that it and `run` leave for every process of the job."""

from __future__ import annotations

import os
from dataclasses import replace

from fabric_compat.config import settings
from fabric_compat.config.releases import Release, choose_release
from fabric_compat.config.settings import Overrides, SpeedOptions
from fabric_compat.runner.imports import provide_old_paths
from fabric_compat.utils import patches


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

    Call it before the old imports. The five hardware arguments replace what the program passes to the constructor, and
    `None` leaves the program's value alone.

    Args:
        release: The release whose behaviour the program gets, such as `"1.6"`. By default it is read from
            `FABRIC_COMPAT_LIGHTNING` or `pyproject.toml`.
        accelerator: For example `"cpu"`, to rehearse a GPU program.
        strategy: The name of a strategy, such as `"ddp"`.
        devices: The number of devices on each machine, or their indices.
        num_nodes: The number of machines.
        precision: For example `32` or `"bf16"`.
        trust_checkpoints: Let `load` and `torch.load` unpickle anything.
        compile: Turn on `compile` for every `Lite`.
        prefetch: Turn on `prefetch` for every `Lite`.

    Raises:
        ValueError: If the release or an override is invalid. No setting is changed then.

    Example::

        import fabric_compat

        fabric_compat.install("1.6", accelerator="cpu")
        from pytorch_lightning.lite import LightningLite
    """
    overrides = Overrides(accelerator, strategy, devices, num_nodes, precision)
    publish(
        choose_release(release).release, overrides, SpeedOptions(compile, prefetch), trust_checkpoints=trust_checkpoints
    )
    provide_old_paths()


def publish(release: Release, overrides: Overrides, options: SpeedOptions, *, trust_checkpoints: bool) -> None:
    """Put the settings into the environment. Nothing changes if one of them is invalid."""
    from fabric_compat.translate.overrides import parse_overrides

    merged = replace(settings.read_overrides(), **parse_overrides(overrides).given())
    settings.write_speed_options(settings.add_inherited_options(options))
    patches.CHILD_ENVIRONMENT.set_item(os.environ, settings.RELEASE_VARIABLE, release.name)
    settings.write_overrides(merged)
    if trust_checkpoints:
        settings.trust_checkpoints()
    settings.provide_paths_to_children()
