"""Private names of Lightning's Trainer. It is installed twice, so each copy is reached through a `TrainerPackage`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from typing import Any

from fabric_compat.internals.missing import explain_missing_name

DISTRIBUTIONS = {"pytorch_lightning": "pytorch-lightning", "lightning.pytorch": "lightning"}

# What `trainer/` overrides, replaces or calls, by the module or `module:class` that has it.
PRIVATE_NAMES: Mapping[str, str] = {
    "trainer.call": """
        _call_and_handle_interrupt _call_callback_hooks _call_callbacks_load_state_dict
        _call_callbacks_on_load_checkpoint _call_callbacks_on_save_checkpoint _call_configure_model
        _call_lightning_datamodule_hook _call_lightning_module_hook _call_setup_hook _call_strategy_hook _interrupt
    """,
    "trainer.connectors.logger_connector.result:_ResultCollection": "_get_cache",
    "callbacks:ModelPruning": "_copy_param",
    "core.module": "is_param_in_hook_signature",
    "loops.training_epoch_loop": "is_param_in_hook_signature",
    "trainer.trainer": "_verify_loop_configurations",
    "trainer.trainer:Trainer": "_run _run_sanity_check _run_stage _teardown _results",
    "trainer.connectors.data_connector": "_request_dataloader",
    "trainer.connectors.data_connector:_DataConnector": """
        _prepare_dataloader _requires_distributed_sampler _resolve_sampler attach_data prepare_data
    """,
    "trainer.connectors.checkpoint_connector": "_pl_migrate_checkpoint",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": """
        dump_checkpoint restore_callbacks restore_datamodule restore_loops restore_model resume_start
    """,
    "trainer.connectors.signal_connector:_SignalConnector": "_sigterm_notifier_fn register_signal_handlers",
    "trainer.connectors.logger_connector.fx_validator:_FxValidator": "functions",
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": """
        epoch_end_reached on_epoch_end update_train_epoch_metrics
    """,
    "loops.fit_loop": "_check_dataloader_iterable _request_dataloader _select_data_fetcher _set_sampler_epoch",
    "loops.fit_loop:_FitLoop": """
        _can_stop_early _should_accumulate _warn_if_modules_in_eval_mode on_advance_end on_advance_start on_run_end
        on_run_start reset setup_data
    """,
    "loops.training_epoch_loop:_TrainingEpochLoop": """
        _broadcast_sigterm_tensor _is_training_done _is_validation_done _num_ready_batches_reached
        _should_accumulate _should_check_val_epoch _should_check_val_fx _update_learning_rates advance
        on_advance_end on_run_start reset update_lr_schedulers
    """,
    "loops.optimization.automatic:_AutomaticOptimization": """
        _make_backward_fn _make_zero_grad_fn _on_before_zero_grad _optimizer_step _optimizer_zero_grad _training_step
    """,
    "loops.optimization.manual:_ManualOptimization": "advance run",
    "loops.evaluation_loop": "_check_dataloader_iterable _request_dataloader _select_data_fetcher _set_sampler_epoch",
    "loops.evaluation_loop:_EvaluationLoop": """
        _on_evaluation_end _on_evaluation_epoch_end _on_evaluation_epoch_start _on_evaluation_model_eval
        _on_evaluation_model_train _should_reload_val_dl _verify_dataloader_idx_requirement on_run_end reset
    """,
    "loops.prediction_loop:_PredictionLoop": """
        _build_step_args_from_hook_kwargs _on_predict_model_train _verify_dataloader_idx_requirement
    """,
    "loops.fetchers": "_DataFetcher _PrefetchDataFetcher",
    "core.optimizer": "_validate_multiple_optimizers_support _validate_scheduler_api",
    "core.saving": "pl_load",
    "utilities.combined_loader": "_SUPPORTED_MODES",
    "callbacks.model_checkpoint:ModelCheckpoint": """
        _format_checkpoint_name _monitor_candidates _save_last_checkpoint _save_topk_checkpoint
        _get_metric_interpolated_filepath_name
        _should_remove_checkpoint _should_save_on_train_epoch_end _should_skip_saving_checkpoint
    """,
    "callbacks.early_stopping:EarlyStopping": "_run_early_stopping_check",
    "strategies.deepspeed:DeepSpeedStrategy": "_auto_select_batch_size _init_deepspeed_distributed",
}


@dataclass(frozen=True)
class TrainerPackage:
    """`pytorch_lightning` or `lightning.pytorch`. `package["core.module:LightningModule"]` looks inside it."""

    name: str

    def __getitem__(self, path: str) -> Any:
        module, _, attributes = path.partition(":")
        return reduce(getattr, filter(None, attributes.split(".")), import_module(f"{self.name}.{module}".rstrip(".")))


def find_package(cls: type) -> TrainerPackage:
    """Return the copy of Lightning from which a class derives."""
    modules = (base.__module__ for base in cls.__mro__)
    return TrainerPackage(next(name for module in modules for name in DISTRIBUTIONS if module.startswith(f"{name}.")))


@cache
def require_private_names(package: TrainerPackage) -> None:
    """Raise an error that names the installed version of Lightning if it lacks one of `PRIVATE_NAMES`."""
    with explain_missing_name(DISTRIBUTIONS[package.name], needed_for="The old Trainer"):
        for path, names in PRIVATE_NAMES.items():
            try:
                for name in names.split():
                    getattr(package[path], name)
            except AttributeError as error:
                raise ImportError(error) from None
