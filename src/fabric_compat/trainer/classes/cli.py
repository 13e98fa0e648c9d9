"""`LightningCLI` with its old arguments, the old Trainer, and the configuration files that were written for them."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

from fabric_compat.legacy.paths import TRAINER_CLASSES, resolve
from fabric_compat.trainer.classes.members import Method, add_members, wrap_methods
from fabric_compat.trainer.state import choose_trainer_release, replace_helpers

_SUBCOMMANDS = ("fit", "validate", "test", "predict")
_PARSER_ARGUMENTS = {"description": "description", "env_prefix": "env_prefix", "env_parse": "default_env"}


def adapt_cli(module: ModuleType) -> None:
    wrap_methods(module.LightningCLI, __init__=partial(_initialise, module), _set_seed=partial(_set_seed, module))
    # Lightning 2 would replace the model's configuration by the hyperparameters of `ckpt_path`.
    add_members(
        module.LightningCLI, _parse_ckpt_path=lambda self: None, add_default_arguments_to_parser=_add_seed_option
    )


def _initialise(module: ModuleType, today: Method, self: Any, *args: object, **kwargs: Any) -> None:
    release = choose_trainer_release()
    for name in ("filename", "overwrite", "multifile"):
        if f"save_config_{name}" in kwargs:
            keyword = "config_filename" if name == "filename" else name
            kwargs["save_config_kwargs"] = {
                **(kwargs.get("save_config_kwargs") or {}),
                keyword: kwargs.pop(f"save_config_{name}"),
            }
    if old := {new: kwargs.pop(name) for name, new in _PARSER_ARGUMENTS.items() if name in kwargs}:
        kwargs["parser_kwargs"] = old | (kwargs.get("parser_kwargs") or {})
    kwargs.pop("auto_registry", None)  # Every imported subclass is found by its name today.
    kwargs.setdefault("trainer_class", resolve(TRAINER_CLASSES[module.__name__.removesuffix(".cli")]))
    kwargs.setdefault("load_from_checkpoint_support", False)
    if release.cli_seeds_on_request:
        kwargs.setdefault("seed_everything_default", None)
    fits = (
        release.cli_always_fits
        and "run" not in kwargs
        and not set(kwargs.get("args") or sys.argv[1:]) & set(_SUBCOMMANDS)
    )
    today(self, *args, **(kwargs | {"run": False} if fits else kwargs))
    if fits:
        _fit(self)


def _fit(cli: Any) -> None:
    cli.fit_kwargs = {"model": cli.model, "datamodule": cli.datamodule}
    steps = {
        "prepare_fit_kwargs": None,
        "before_fit": None,
        "fit": lambda: cli.trainer.fit(**cli.fit_kwargs),
        "after_fit": None,
    }
    for name, default in steps.items():
        if step := getattr(cli, name, default):
            step()


def _add_seed_option(self: Any, parser: Any) -> None:
    parser.add_argument(
        "--seed_everything",
        type=bool | int | None,
        default=self.seed_everything_default,
        help="The global seed.",
    )


def _set_seed(module: ModuleType, today: Method, self: Any) -> None:
    from fabric_compat.bridges.lightning.seeding import seed_everything

    if self._get(self.config, "seed_everything") is not None:
        with replace_helpers(module, seed_everything=seed_everything):
            today(self)


class Registry:
    """One of the old registries. Classes need no registration today, so it only hands them back."""

    def __call__(self, cls: type, *args: object, **kwargs: object) -> type:
        return cls

    def register_classes(self, *args: object, **kwargs: object) -> None:
        """Do nothing, because the module's classes are imported already."""


REGISTRY = Registry()
