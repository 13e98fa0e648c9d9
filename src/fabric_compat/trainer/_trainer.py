"""The old Trainer: today's, with old arguments in front of it and our mixins in its loops and connectors."""

from __future__ import annotations

import ast
import os
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext, suppress
from typing import Any, cast

import torch
from lightning.fabric.utilities.seed import reset_seed

from fabric_compat.accelerators.host import ThisHost
from fabric_compat.config.settings import SpeedOptions, add_inherited_options, read_overrides
from fabric_compat.config.trainer_names import REMOVED_ARGUMENTS
from fabric_compat.diagnostics.errors import convert_errors
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn, warn_on_rank_zero
from fabric_compat.internals.trainer import find_package, require_private_names
from fabric_compat.launch.supervisor.script import join_parent
from fabric_compat.serialization.checkpoint_io import use_safe_io
from fabric_compat.trainer import options
from fabric_compat.trainer.attributes import OldAttributes
from fabric_compat.trainer.building import build_keywords
from fabric_compat.trainer.checks import OLD_STEPS, accept_old_models, refuse_old_steps
from fabric_compat.trainer.classes.logging import reduce_epochs_over_ranks
from fabric_compat.trainer.connectors.checkpoints import CheckpointConnector, is_requeue_file, is_tuner_file
from fabric_compat.trainer.connectors.data import DataConnector
from fabric_compat.trainer.connectors.signals import SignalConnector
from fabric_compat.trainer.hooks.calling import call_model, call_removed, defines, list_callbacks
from fabric_compat.trainer.hooks.dispatch import take_over_hooks
from fabric_compat.trainer.hooks.signatures import remember_signatures
from fabric_compat.trainer.launching import take_over_launching
from fabric_compat.trainer.loops.epoch import TrainingEpochLoop
from fabric_compat.trainer.loops.evaluation import EvaluationLoop, PredictionLoop
from fabric_compat.trainer.loops.fit import FitLoop
from fabric_compat.trainer.loops.optimization import AutomaticOptimization, ManualOptimization
from fabric_compat.trainer.signature import build_signature, instantiate_classes
from fabric_compat.trainer.state import OldState, choose_trainer_release, get_state, mix_in, replace_helpers
from fabric_compat.translate.trainer import KNOWN_ARGUMENTS, translate_trainer
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import Kwargs

_UNSET: Any = object()


class OldTrainer(OldAttributes):
    """The mixin in front of either copy of Lightning's `Trainer`."""

    def __init__(self, *args: object, **kwargs: Any) -> None:
        if len(args) > 1:
            raise TypeError("Trainer() takes only `logger` by position, because the releases disagree on the rest.")
        given = (
            _read_variables()
            | dict(zip(["logger"], args, strict=False))
            | {name: instantiate_classes(name, value) for name, value in kwargs.items()}
        )
        release = choose_trainer_release()
        refuse_old_steps(type(self), OLD_STEPS)
        join_parent()
        with convert_errors(release):
            translation = translate_trainer(given, release, read_overrides(), ThisHost(release))
        state = self._old_state = OldState(release, find_package(type(self)), translation.removed, given)
        keywords = build_keywords(translation, state)
        self._call_init_hook("on_init_start", keywords["callbacks"])
        super().__init__(**keywords)
        self._adapt_parts()
        warn(*translation.notes, *_note_speed_options())
        self._call_init_hook("on_init_end", list_callbacks(self))

    def _call_init_hook(self, name: str, callbacks: Any) -> None:
        for callback in callbacks if get_state(self).release.calls_general_hooks else ():
            if defines(callback, name):
                getattr(callback, name)(self)

    def _adapt_parts(self) -> None:
        state, strategy, epoch_loop = get_state(self), self.strategy, self.fit_loop.epoch_loop
        for mixin, part in (
            (FitLoop, self.fit_loop),
            (TrainingEpochLoop, epoch_loop),
            (AutomaticOptimization, epoch_loop.automatic_optimization),
            (ManualOptimization, epoch_loop.manual_optimization),
            *((EvaluationLoop, loop) for loop in (epoch_loop.val_loop, self.validate_loop, self.test_loop)),
            (PredictionLoop, self.predict_loop),
            (DataConnector, self._data_connector),
            (CheckpointConnector, self._checkpoint_connector),
            (SignalConnector, self._signal_connector),
        ):
            mix_in(mixin, part)
        if has_base_named(type(strategy), "lightning", "DeepSpeedStrategy"):
            from fabric_compat.trainer.deepspeed import DeepSpeedStrategy

            mix_in(DeepSpeedStrategy, strategy)
        elif self.use_ddp and not self.use_tpu and state.release.searches_unused_parameters:
            vars(strategy)["_ddp_kwargs"].setdefault("find_unused_parameters", True)
        if not (self.use_tpu or has_base_named(type(strategy), "lightning", "FSDPStrategy")):
            strategy._checkpoint_io = use_safe_io(strategy._checkpoint_io)
        if self.overfit_batches and state.release.overfits_on_training_data:
            self.limit_test_batches = self.limit_val_batches
        elif self.overfit_batches and state.release.overfits_without_validation:
            self.limit_val_batches = 0

    @classmethod
    def add_argparse_args(
        cls, parent_parser: ArgumentParser, *, use_argument_group: bool | None = None
    ) -> ArgumentParser:
        release = choose_trainer_release()
        return options.add_options(
            "pl.Trainer", options.list_trainer_arguments(cls, release), parent_parser, release, use_argument_group
        )

    @classmethod
    def from_argparse_args(cls, args: ArgumentParser | Namespace, **kwargs: object) -> OldTrainer:
        # An option that only another release's Trainer had is the program's own.
        names = [argument.name for argument in options.list_trainer_arguments(cls, choose_trainer_release())]
        return options.build_from_options(cls, names, args, **kwargs)

    @classmethod
    def parse_argparser(cls, arg_parser: ArgumentParser | Namespace) -> Namespace:
        return options.parse_options(arg_parser, options.list_trainer_arguments(cls, choose_trainer_release()))

    @classmethod
    def default_attributes(cls) -> Kwargs:
        return {
            argument.name: argument.default
            for argument in options.list_trainer_arguments(cls, choose_trainer_release())
        }

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
        *,
        train_dataloader: Any = None,
    ) -> None:
        state = get_state(self)
        if "automatic_optimization" in state.removed:
            model._automatic_optimization = state.removed["automatic_optimization"]
        state.was_stopped = self.should_stop and state.release.remembers_request_to_stop
        loaders = train_dataloader if train_dataloaders is None else train_dataloaders
        super().fit(model, loaders, val_dataloaders, datamodule, ckpt_path or self._find_file_to_resume(), weights_only)

    def _find_file_to_resume(self) -> Any:
        state, path = get_state(self), self.resume_from_checkpoint
        if (
            state.package["plugins.environments:SLURMEnvironment"].detect()
            and self._checkpoint_connector._hpc_resume_path
        ):
            return None  # A requeued job continues from its own file, which Lightning finds.
        if (
            path
            and state.release.starts_afresh_without_checkpoint
            and "://" not in str(path)
            and not os.path.exists(str(path))
        ):
            warn_on_rank_zero(f"There is no checkpoint at {path}, so training starts from scratch.")
            return None
        return path

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Any = _UNSET,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
        *,
        val_dataloaders: Any = None,
    ) -> Any:
        loaders = val_dataloaders if dataloaders is None else dataloaders
        model, path = self._choose_weights(model, ckpt_path)
        return super().validate(model, loaders, path, verbose, datamodule, weights_only)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Any = _UNSET,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
        *,
        test_dataloaders: Any = None,
    ) -> Any:
        loaders = test_dataloaders if dataloaders is None else dataloaders
        if (
            get_state(self).release.tolerates_missing_test
            and (tested := self.lightning_module if model is None else model) is not None
        ):
            has_loader = loaders is not None or any(
                defines(owner, "test_dataloader")
                for owner in (tested, datamodule or vars(self)["datamodule"])
                if owner is not None
            )
            if not (has_loader and defines(tested, "test_step")):
                warn_on_rank_zero("`test` does nothing, because the model has no `test_step` or no test loader.")
                return []
        model, path = self._choose_weights(model, ckpt_path)
        return super().test(model, loaders, path, verbose, datamodule, weights_only)

    def _choose_weights(self, model: object, path: object) -> tuple[Any, Any]:
        """Return the model and the checkpoint with which today's `test` evaluates the weights that the old one did."""
        if path is _UNSET or not get_state(self).release.ignores_checkpoint_beside_model:
            return model, None if path is _UNSET else path
        if model is None:
            return self.lightning_module if path is None else None, path
        if path is not None:
            warn(Note("FC323", f"ckpt_path={str(path)!r}", "`ckpt_path` without the model, or `load_from_checkpoint`"))
        return model, None

    def tune(self, *args: object, **kwargs: object) -> Kwargs:
        for name in ("auto_lr_find", "auto_scale_batch_size"):
            if getattr(self, name):
                raise ValueError(f"`tune` with `{name}` was removed from the Trainer. Use {REMOVED_ARGUMENTS[name]}.")
        return {}

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: object = None) -> None:
        """Save without Lightning 2's barrier, because old programs call this on rank 0 alone."""
        if self.model is None:
            super().save_checkpoint(filepath)  # Raises Lightning's own error.
        connector = cast(CheckpointConnector, self._checkpoint_connector)
        checkpoint = connector.dump_checkpoint(weights_only, keeps_place=is_tuner_file(filepath))
        if is_requeue_file(filepath):
            call_model(self, "on_hpc_save", checkpoint)
        self.strategy.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        for name in ("precision", "use_amp", "use_ddp", "use_dp", "use_ddp2", "use_tpu"):
            if not hasattr(model, name):  # The old Trainer copied these onto the model.
                setattr(model, name, getattr(self, name))
        state = get_state(self)
        is_deferred = ckpt_path and self.training and state.release.restores_after_pretrain_start
        state.deferred_restore = (ckpt_path, weights_only) if is_deferred else None
        keeps_metrics = self.training and state.release.keeps_callback_metrics
        kept = {"reset_metrics": lambda: None} if keeps_metrics else {}
        with (
            accept_old_models(self),
            remember_signatures(state.package),
            reduce_epochs_over_ranks(state),
            replace_helpers(self._logger_connector, **kept),
        ):
            return super()._run(model, None if is_deferred else ckpt_path, weights_only)

    def _run_stage(self) -> Any:
        release = get_state(self).release
        if not self.training:
            calls_fit_hooks = self.testing and release.tests_through_fit
            for hook in (
                ("on_fit_start", *(_PRETRAIN_HOOKS if release.prepares_test_like_training else ()))
                if calls_fit_hooks
                else ()
            ):
                call_removed(self, hook)
            results = super()._run_stage()
            if calls_fit_hooks:
                call_removed(self, "on_fit_end")
            return results
        self.strategy.barrier("run-stage")
        self.should_stop = self.should_stop or get_state(self).was_stopped
        call_removed(self, "on_pretrain_routine_start")
        if deferred := get_state(self).deferred_restore:
            self._checkpoint_connector.restore(*deferred)
        call_removed(self, "on_pretrain_routine_end")
        with nullcontext() if release.sanity_check_draws else get_state(self).package["utilities.seed:isolate_rng"]():
            self._run_sanity_check()
        if release.reseeds_after_sanity_check and self.enable_validation and self.num_sanity_val_steps > 0:
            reset_seed()
        if release.sets_training_mode and self.model is not None:
            self.model.train()
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(self._detect_anomaly):
            self.fit_loop.run()
        return None


_PRETRAIN_HOOKS = ("on_pretrain_routine_start", "on_pretrain_routine_end")


def prepare_class(cls: type[OldTrainer]) -> None:
    """Make a copy of Lightning ready for its old Trainer, and give the class a constructor with a full signature."""
    package = find_package(cls)
    require_private_names(package)
    take_over_hooks(package)
    take_over_launching(package)

    def initialise(self: OldTrainer, *args: object, **kwargs: object) -> None:
        OldTrainer.__init__(self, *args, **kwargs)

    vars(initialise)["__signature__"] = build_signature(package[":Trainer"], choose_trainer_release())
    type.__setattr__(cls, "__init__", initialise)


def _read_variables() -> Kwargs:
    """Return the arguments that are set as `PL_TRAINER_GPUS` and so on."""
    values: Kwargs = {}
    for name in KNOWN_ARGUMENTS:
        if text := os.environ.get(f"PL_TRAINER_{name.upper()}"):
            values[name] = text
            with suppress(ValueError, SyntaxError):
                values[name] = ast.literal_eval(text)
    return values


def _note_speed_options() -> list[Note]:
    switches = add_inherited_options(SpeedOptions())
    advice = {"compile": "`torch.compile` on the model's parts", "prefetch": "workers and `pin_memory=True`"}
    return [Note("FC324", f"--{name}", use) for name, use in advice.items() if getattr(switches, name)]
