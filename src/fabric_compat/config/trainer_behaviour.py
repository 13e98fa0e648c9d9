"""What the Trainer of each 1.x release did differently from today's, without any error to show it.

Each field names its releases and says in one sentence what they did. The manual's table is made from these sentences.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from fabric_compat.config.series import list_series
from fabric_compat.config.trainer_names import HOOK_RELEASES


def _during(first: str, last: str, description: str) -> bool:
    return field(default=False, metadata={"releases": list_series(first, last), "description": description})


def _until(last: str, description: str) -> bool:
    return _during("1.0", last, description)


def _always(description: str) -> bool:
    return _until("1.9", description)


@dataclass(frozen=True, repr=False, kw_only=True)
class TrainerBehaviour:
    """The fields of a `Release` that concern the Trainer. All are false for Lightning 2."""

    # The constructor
    searches_unused_parameters: bool = _always("DDP searched for unused parameters unless it was told not to.")
    spawns_by_default: bool = _always("Several devices without a strategy meant `ddp_spawn`.")
    logs_to_tensorboard: bool = _always("The default logger was TensorBoard's, and the progress bar was tqdm's.")
    reads_gpu_text_as_index: bool = _until("1.4", '`gpus="3"` meant the GPU with index 3, not three GPUs.')
    resets_cudnn_benchmark: bool = _until("1.5", "The constructor switched `cudnn.benchmark` off unless it was given.")
    is_deterministic_in_cudnn_only: bool = _until("1.4", "`deterministic=True` concerned cuDNN alone.")
    always_limits_epochs: bool = _until("1.1", "`max_epochs` was 1000 by default, also beside `max_steps`.")
    trains_at_least_one_epoch: bool = _until("1.5", "`min_epochs` was 1 by default.")
    has_none_for_no_max_steps: bool = _until("1.4", "An unset `trainer.max_steps` was `None`, not -1.")
    has_numeric_precision: bool = _until("1.8", '`trainer.precision` was a number, such as `32`. In 1.9 it was `"32"`.')
    evaluates_under_no_grad: bool = _until("1.6", "`test` and `predict` ran under `no_grad`, not in inference mode.")
    copies_argument_parser: bool = _until(
        "1.2", "`add_argparse_args` returned a new parser, and left its argument alone."
    )
    overfits_on_training_data: bool = _until("1.5", "With `overfit_batches`, validation and tests read training data.")
    overfits_without_validation: bool = _during("1.6", "1.6", "`overfit_batches` switched validation off.")

    # The model
    sets_training_mode: bool = _always(
        "`fit` put every layer into training mode, and so did the end of each validation or test."
    )
    zeroes_gradients_before_validation: bool = _always(
        "Every validation zeroed the gradients, also those that were still being accumulated."
    )
    resets_metric_after_compute: bool = _until("1.1", "A metric of `pl.metrics` started afresh after each `compute`.")
    squeezes_input_of_accuracy: bool = _during(
        "1.2", "1.4", "The accuracy of `pl.metrics` ignored dimensions of size 1, so a column of scores was binary."
    )
    has_tqdm_progress_bar: bool = _until("1.6", "`ProgressBar` was tqdm's bar, and not the base class of all bars.")
    has_none_for_no_trainer: bool = _until("1.6", "A model's `trainer` was `None` until it was given to one.")
    lends_loaders_to_the_model: bool = _until(
        "1.4", "The loaders of `fit` and of a data module became the model's own `train_dataloader()` and so on."
    )
    tolerates_missing_test: bool = _until("1.4", "`test` did nothing if the model had no step or no loader for it.")

    # Hooks
    calls_step_end_hooks: bool = _always("`training_step_end` and its relatives were called.")
    calls_general_hooks: bool = _during(
        *HOOK_RELEASES["on_epoch_start"],
        "`on_epoch_*`, `on_batch_*`, `on_pretrain_routine_*` and `on_init_*` were called.",
    )
    calls_epoch_hooks_in_evaluation: bool = _during(
        "1.2", "1.7", "`on_epoch_start` and `on_epoch_end` also surrounded each validation and test."
    )
    calls_general_end_hooks_first: bool = _until(
        "1.1", "`on_batch_end` and `on_epoch_end` came before the hooks with `train` in their names."
    )
    calls_loader_hooks: bool = _during(
        *HOOK_RELEASES["on_train_dataloader"], "`on_train_dataloader` and its relatives were called."
    )
    calls_keyboard_interrupt_hook: bool = _during(
        *HOOK_RELEASES["on_keyboard_interrupt"], "Ctrl-C called `on_keyboard_interrupt`."
    )
    passes_train_loader_index: bool = _until("1.4", "The hooks of a training batch also got a `dataloader_idx`.")
    passes_outputs_to_epoch_hook: bool = _until("1.4", "`on_train_epoch_end` could take the epoch's `outputs`.")
    prepares_test_like_training: bool = _until("1.1", "`test` also called `on_pretrain_routine_*`.")
    tests_through_fit: bool = _until("1.2", "`test` also called `on_fit_start` and `on_fit_end`.")
    runs_data_hooks_once: bool = _until(
        "1.5", "A data module's `setup` and `prepare_data` ran once, even when they were first called by hand."
    )
    skips_repeated_data_hooks: bool = _during("1.3", "1.5", "A second call of those by hand did nothing either.")
    returns_after_interrupt: bool = _always("After Ctrl-C, `fit` returned with `interrupted` set.")

    # The order of an epoch
    counts_batches_as_steps: bool = _until(
        "1.5", "`global_step` counted the batches that stepped, and rose after a batch's hooks and validation."
    )
    counts_last_step_late: bool = _until("1.3", "An epoch's last step was counted only after the epoch's end.")
    counts_skipped_batch: bool = _until("1.2", "The batch at which a hook returned -1 counted as a step.")
    counts_last_step_of_stream_twice: bool = _until(
        "1.1", "The last step of a loader without a length was counted twice."
    )
    skips_validation_of_cut_stream: bool = _until(
        "1.2", "Such a loader was not validated if `limit_train_batches` ended its epoch."
    )
    always_starts_training: bool = _until("1.3", "`on_train_start` was called even with nothing left to train.")
    ends_training_once: bool = _until("1.3", "A second `fit` did not call `on_train_end`.")
    validates_after_epoch_hooks: bool = _during(
        "1.2", "1.3", "The validation at an epoch's end came after `on_train_epoch_end`."
    )
    reduces_outputs_last: bool = _during("1.1", "1.2", "`training_epoch_end` came after `on_train_epoch_end`.")
    restores_mode_before_validation_end: bool = _until("1.0", "`on_validation_end` ran in training mode.")
    stops_epoch_before_minimum: bool = _until(
        "1.7", "`should_stop` ended the epoch even before `min_epochs` or `min_steps` was reached."
    )
    validates_on_early_request_to_stop: bool = _until("1.8", "Such an early `should_stop` also started a validation.")
    forgets_early_request_to_stop: bool = _during("1.2", "1.7", "An early `should_stop` was then reset.")
    reused_optimizers_of_first_fit: bool = _during(
        "1.1", "1.1", "A second `fit` stepped the first one's optimizers. This fault is fixed here, with a warning."
    )
    remembers_request_to_stop: bool = _always("A second `fit` did nothing if the first had been stopped early.")
    stays_in_last_epoch: bool = _until(
        "1.5", "After `fit`, `current_epoch` was the last epoch, and a second `fit` repeated that epoch."
    )

    # Optimizers and schedulers
    zeroes_gradients_after_step: bool = _until("1.1", "Gradients were zeroed after the step, not before `backward`.")
    toggles_whole_model: bool = _until(
        "1.1", "With several optimizers, exactly the current one's parameters required gradients, also afterwards."
    )
    clips_whole_model: bool = _until("1.1", "Clipping measured the whole model, not one optimizer's parameters.")
    clips_before_step_hook: bool = _until("1.4", "Gradients were clipped before `on_before_optimizer_step`.")
    calls_step_hook_first: bool = _during(
        "1.4", "1.4", "Without a scaler, `on_before_optimizer_step` came before `training_step`."
    )
    drops_last_accumulation_of_stream: bool = _until(
        "1.4", "A loader without a length never stepped for its incomplete last accumulation."
    )
    reports_only_last_backward: bool = _until(
        "1.3", "`on_after_backward` came after clipping, and only for a batch that stepped."
    )
    clipped_scaled_gradients: bool = _during(
        "1.4", "1.4", "At precision 16, clipping saw scaled gradients. This fault is fixed here, with a warning."
    )
    counts_frequency_over_the_run: bool = _until(
        "1.3", "`frequency` chose the optimizer by the batch's index in the run, not in its epoch."
    )
    steps_active_schedulers_only: bool = _during(
        "1.3", "1.9", "With `frequency`, only the scheduler of the optimizer whose turn it was stepped."
    )
    steps_schedulers_after_validation: bool = _until("1.3", "Schedulers stepped after a batch's hooks and validation.")
    steps_schedulers_of_manual_optimization: bool = _until("1.2", "The Trainer also stepped schedulers in manual mode.")
    skips_schedulers_without_validation: bool = _during(
        "1.2", "1.2", "In an epoch that `check_val_every_n_epoch` left without validation, no epoch scheduler stepped."
    )
    steps_schedulers_twice_before_reloading: bool = _during(
        "1.2", "1.2", "With reloaded loaders and no sanity check, schedulers stepped twice until the first validation."
    )
    skips_paired_schedulers_without_validation: bool = _during(
        "1.3", "1.3", "Epoch schedulers from a list of dictionaries stepped only in an epoch that ended in validation."
    )
    steps_schedulers_twice_on_resume: bool = _during(
        "1.8",
        "1.9",
        "A resumed epoch ended with one more step of the epoch schedulers, in place of those with a monitor.",
    )
    steps_next_turns_plateau: bool = _during(
        "1.4", "1.4", "With `frequency`, an epoch ended with the next batch's `ReduceLROnPlateau`."
    )
    steps_plateau_in_short_epoch: bool = _until(
        "1.4", "`ReduceLROnPlateau` also stepped in an epoch that was cut short."
    )

    # Outputs and logging
    reduces_epochs_over_ranks: bool = _during(
        "1.4", "1.6", "An epoch's logged value was reduced over the ranks, also without `sync_dist`."
    )
    reports_undivided_loss: bool = _until("1.4", "The loss in a step's outputs was not divided by the accumulation.")
    detaches_outputs: bool = _until("1.5", "Everything that `training_step` returned was detached.")
    groups_outputs_by_optimizer: bool = _until(
        "1.5", "`training_epoch_end` got `outputs[optimizer][batch]`. From 1.6 it got `outputs[batch][optimizer]`."
    )
    closes_gaps_in_outputs: bool = _until("1.4", "The outputs of a batch moved up if an optimizer had none.")
    nests_batch_outputs: bool = _until("1.2", '`on_train_batch_end` got `outputs[optimizer][0]["minimize"]`.')
    logs_returned_dictionaries: bool = _until(
        "1.2", 'What a step returned under `"log"` and `"progress_bar"` was logged, as was an epoch-end hook\'s result.'
    )
    logs_leniently: bool = _until("1.3", "`self.log` was accepted in every hook, and with changing arguments.")
    weighs_by_first_entry: bool = _until(
        "1.5", "An epoch's mean took its weights from the first entry of each batch, even from a string's length."
    )
    returns_callback_metrics: bool = _during("1.4", "1.5", "`test` also returned the values that had `logger=False`.")
    names_norms_with_underscore: bool = _until(
        "1.4", "`track_grad_norm` had `_` before each name, and only on logged steps."
    )
    logs_norms_by_step: bool = _until("1.3", "`track_grad_norm` logged no mean of the epoch.")
    keeps_callback_metrics: bool = _until(
        "1.3", "`callback_metrics` kept the values of the sanity check and of an earlier `fit`."
    )
    monitors_last_step_value: bool = _until(
        "1.2", "The plain name of a value with `on_step` and `on_epoch` meant the last step's."
    )
    carries_training_means: bool = _during(
        "1.4", "1.6", "A value that an epoch's first batch did not log was averaged with its earlier epochs."
    )
    carries_validation_means: bool = _during(
        "1.4", "1.4", "With several validation loaders, each mean included the earlier validations."
    )
    logged_accumulated_batches: bool = _until(
        "1.0", "Batches that only accumulated were logged too. This is not reproduced, and gets a warning."
    )
    stored_logged_values: bool = _during(
        "1.6", "1.9", "A checkpoint held its epoch's running means. This is not reproduced, and gets a warning."
    )
    combines_loggers: bool = _until(
        "1.7",
        "Several loggers became one `LoggerCollection`, and checkpoints went to a folder with their joined names.",
    )
    repeats_equal_logger_names: bool = _until("1.5", "That folder repeated a name or version which the loggers shared.")
    names_logs_default: bool = _until("1.5", 'A `TensorBoardLogger` or `CSVLogger` was named `"default"` by default.')

    # Data and random numbers
    starts_loaders_after_hooks: bool = _always(
        "A loader was started once for each epoch or validation, after the hooks that announce it."
    )
    fetches_training_batch_ahead: bool = _until("1.5", "Training fetched one batch ahead.")
    fetches_evaluation_batch_ahead: bool = _during("1.5", "1.5", "Validation and tests fetched one batch ahead.")
    fetches_past_evaluation_limit: bool = _until(
        "1.3", "An evaluation with a limit fetched one batch more than it used."
    )
    requests_validation_loader_at_start: bool = _until("1.6", "`fit` asked for the validation loader before training.")
    reloads_for_each_validation: bool = _until(
        "1.4", "Reloading asked for the validation loader before each validation."
    )
    wraps_training_loader: bool = _during(
        "1.2", "1.9", "`trainer.train_dataloader` had `.loaders` and `.dataset.datasets`."
    )
    sanity_check_draws: bool = _until("1.5", "The sanity check used up random draws.")
    reseeds_after_sanity_check: bool = _during("1.3", "1.5", "The global seed was set again after the sanity check.")
    reseeds_spawned_ranks: bool = _until("1.6", "Spawned ranks started from the global seed, as those of `ddp` do.")
    splits_loaders_own_order: bool = _during(
        "1.7", "1.9", "DDP split the loader's own sampler, so shuffled data was shuffled twice."
    )
    keeps_shuffling_in_evaluation: bool = _during(
        "1.6", "1.9", "Under DDP a shuffled validation loader stayed shuffled. Before, it was read in order."
    )
    shuffles_ranks_without_seed: bool = _until("1.2", "The order under DDP did not depend on the global seed.")
    sets_epoch_of_every_sampler: bool = _during(
        "1.6",
        "1.9",
        "Batch samplers and validation samplers got `set_epoch` too. Before, only the training sampler did.",
    )

    # Checkpoints and early stopping
    saves_last_at_every_check: bool = _always("`last.ckpt` was written at every check, whatever `monitor` showed.")
    saves_last_every_epoch: bool = _during("1.6", "1.9", "`last.ckpt` was also written between `every_n_epochs`.")
    saves_last_at_train_end: bool = _during("1.4", "1.5", "`last.ckpt` was written once more when training ended.")
    saves_last_alone: bool = _until("1.2", "Without `monitor`, `save_last=True` wrote no other file.")
    overwrites_last: bool = _until("1.6", "A second run overwrote `last.ckpt` instead of writing `last-v1.ckpt`.")
    saves_before_model_epoch_end: bool = _during(
        "1.4", "1.9", "`ModelCheckpoint` saved before the model's `on_train_epoch_end`."
    )
    saves_before_epoch_hooks: bool = _until("1.0", "Without validation, `ModelCheckpoint` saved before `on_epoch_end`.")
    checks_on_validation_end: bool = _until(
        "1.3", "`ModelCheckpoint` and `EarlyStopping` acted when validation ended, and the former also after training."
    )
    checks_on_every_epoch_end: bool = _during(
        "1.4", "1.4", "Both acted at the end of an epoch that `check_val_every_n_epoch` left without validation."
    )
    saves_on_epoch_end_without_validation: bool = _during(
        "1.9", "1.9", "Without validation, `ModelCheckpoint` saved at an epoch's end whatever `val_check_interval` was."
    )
    stops_early_without_validation: bool = _until("1.2", "Without validation, `EarlyStopping` acted at an epoch's end.")
    monitors_val_loss: bool = _until("1.3", "A `ModelCheckpoint` without `monitor` kept the best `val_loss`.")
    guesses_monitor_mode: bool = _until("1.2", 'A `monitor` with `acc` in its name meant `mode="max"`.')
    stops_upwards_for_acc_alone: bool = _until("1.0", 'For `EarlyStopping`, only `monitor="acc"` itself meant that.')
    trains_on_after_nan: bool = _until("1.2", "`EarlyStopping` did not stop because its monitor was NaN.")
    takes_averaging_start_first: bool = _until(
        "1.6", "The first argument of `StochasticWeightAveraging` was its start."
    )
    takes_checkpoint_filepath: bool = _until("1.1", "`ModelCheckpoint` took `filepath` first, and counted from `-v0`.")
    puts_logger_under_weights_path: bool = _until(
        "1.6", "Checkpoints under `weights_save_path` went to the logger's name and version."
    )
    never_reuses_file_name: bool = _until(
        "1.0", "A better file got a version number, even if it replaced the one with its name."
    )
    names_files_by_epoch: bool = _until("1.0", "A file was named `epoch=1.ckpt`.")
    resumes_at_next_epoch: bool = _until(
        "1.5", "A run resumed at the epoch after its checkpoint's. The file of step 6 was named `step=5`."
    )
    restores_after_pretrain_start: bool = _until(
        "1.3", "A checkpoint was restored after `configure_optimizers` and `on_pretrain_routine_start`."
    )
    forgets_best_files: bool = _until("1.4", "A resumed `ModelCheckpoint` no longer counted its earlier files.")
    starts_afresh_without_checkpoint: bool = _during("1.1", "1.2", "A missing `resume_from_checkpoint` only warned.")
    ignores_checkpoint_beside_model: bool = _until("1.4", "`test(model, ckpt_path=...)` tested the model as it was.")
    stores_returned_callback_state: bool = _until(
        "1.7", "What a callback's `on_save_checkpoint` returned was stored, and came back in `on_load_checkpoint`."
    )
    stops_when_all_ranks_agree: bool = _until("1.8", "`EarlyStopping` stopped only if every rank wanted to.")
    restores_counters_for_testing: bool = _during(
        "1.5", "1.8", "`test(ckpt_path=...)` also took the checkpoint's `current_epoch` and `global_step`."
    )

    # Other callbacks
    tracks_frozen_batch_norm: bool = _until(
        "1.7", "A batch norm that `BaseFinetuning` froze still kept its statistics."
    )
    keeps_weights_after_pruning: bool = _always("`ModelPruning` never put the first weights back for a lottery ticket.")
    nests_written_predictions: bool = _always("`write_on_epoch_end` got one list for each loader, also for one loader.")

    # `LightningCLI`
    cli_always_fits: bool = _until("1.4", "`LightningCLI` had no subcommands, and called `fit`.")
    cli_seeds_on_request: bool = _until("1.6", "`LightningCLI` set no seed unless it was given one.")


def describe_trainer(release: str) -> dict[str, bool]:
    """Return the value of each field for a release, such as `"1.5"`."""
    return {each.name: release in each.metadata["releases"] for each in fields(TrainerBehaviour)}


def guess_mode(monitor: str | None) -> str:
    """Return the mode that the releases with `guesses_monitor_mode` took from a monitored name."""
    return "max" if monitor and ("acc" in monitor or monitor.startswith("fmeasure")) else "min"


def guess_stopping_mode(monitor: str | None, release: TrainerBehaviour) -> str:
    """Return the mode that `EarlyStopping` took from a monitored name."""
    return "min" if release.stops_upwards_for_acc_alone and monitor != "acc" else guess_mode(monitor)
