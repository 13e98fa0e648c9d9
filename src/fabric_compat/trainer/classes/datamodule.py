"""The old methods of `LightningDataModule`, and its record of the hooks that have run."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import wraps
from typing import Any

from fabric_compat.config.trainer_names import DATA_MODULE_ARGUMENTS, DATA_MODULE_FLAGS, STAGES, name_flag
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer import options
from fabric_compat.trainer.classes.members import Method, add_members, add_removed_hooks, wrap_methods
from fabric_compat.trainer.classes.module import make_loading
from fabric_compat.trainer.state import choose_trainer_release
from fabric_compat.utils.overriding import is_overridden


def adapt_datamodule(package: TrainerPackage) -> None:
    cls = package[":LightningDataModule"]

    def init_subclass(subclass: type, /, **kwargs: object) -> None:
        super(cls, subclass).__init_subclass__(**kwargs)
        if choose_trainer_release().runs_data_hooks_once:
            for name in ("prepare_data", "setup", "teardown"):
                _record_calls(subclass, name)

    add_removed_hooks(cls, ("on_save_checkpoint", "on_load_checkpoint"))
    wrap_methods(cls, __init__=_initialise)
    add_members(
        cls,
        __init_subclass__=classmethod(init_subclass),
        add_argparse_args=classmethod(_add_argparse_args),
        from_argparse_args=classmethod(_from_argparse_args),
        load_from_checkpoint=classmethod(make_loading(cls)),
        size=_get_size,
        **dict.fromkeys(DATA_MODULE_FLAGS, False),
        **dict.fromkeys(DATA_MODULE_ARGUMENTS),
        # Old subclasses could do without calling the constructor.
        prepare_data_per_node=True,
        allow_zero_length_dataloader_with_multiple_devices=False,
        _log_hyperparams=False,
    )


def _initialise(today: Method, self: object, *args: object, **kwargs: object) -> None:
    given = dict(zip(DATA_MODULE_ARGUMENTS, args, strict=False)) | {
        name: kwargs.pop(name) for name in DATA_MODULE_ARGUMENTS if name in kwargs
    }
    today(self, **kwargs)
    vars(self).update({name: value for name, value in given.items() if value is not None})


def _get_size(self: Any, dim: int | None = None) -> object:
    return self.dims if dim is None else self.dims[dim]


def _add_argparse_args(
    cls: type, parent_parser: ArgumentParser, *, use_argument_group: bool | None = None
) -> ArgumentParser:
    return options.add_options(
        cls.__name__, options.list_class_arguments(cls), parent_parser, choose_trainer_release(), use_argument_group
    )


def _from_argparse_args(cls: type, /, args: ArgumentParser | Namespace, **kwargs: object) -> object:
    return options.build_from_options(
        cls, [argument.name for argument in options.list_class_arguments(cls)], args, **kwargs
    )


def _record_calls(cls: type, name: str) -> None:
    """Make the hook set `has_setup_fit` and its relatives, which keep the Trainer from calling it again."""
    hook = getattr(cls, name)
    if name not in vars(cls) and (hasattr(hook, "records_calls") or not is_overridden(cls, name)):
        return

    @wraps(hook)
    def call(self: object, *args: object, **kwargs: object) -> object:
        if getattr(type(self), name) is not call:  # A subclass is calling `super()`.
            return hook(self, *args, **kwargs)
        stage = args[0] if args else kwargs.get("stage")
        stages = STAGES[:3] if stage is None else [getattr(stage, "value", stage)]
        flags = [name_flag(name, each) for each in stages]
        has_run = all(getattr(self, flag, False) for flag in flags)
        vars(self).update(dict.fromkeys(flags, True))
        return None if has_run and choose_trainer_release().skips_repeated_data_hooks else hook(self, *args, **kwargs)

    vars(call)["records_calls"] = True
    setattr(cls, name, call)
