"""Turn the old Trainer's arguments into today's. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fabric_compat.config.releases import Release
from fabric_compat.config.settings import Overrides
from fabric_compat.config.trainer_arguments import ARGUMENTS, NEWER_ARGUMENTS, is_default
from fabric_compat.config.trainer_names import REMOVED_ARGUMENTS, SUMMARY_DEPTHS
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.result import FabricArguments, Host
from fabric_compat.translate.spec import format_keywords, format_source, quote_keywords
from fabric_compat.translate.trainer_hardware import HARDWARE_FLAGS, translate_hardware
from fabric_compat.utils.suggest import suggest_nearest
from fabric_compat.utils.types import Kwargs

KNOWN_ARGUMENTS = frozenset({*(argument.name for argument in ARGUMENTS), *NEWER_ARGUMENTS})

# A removed argument that became another one, with a function that returns the new keyword for a value.
_RENAMES: Mapping[str, Callable[[object], Kwargs]] = {
    "checkpoint_callback": lambda value: {"enable_checkpointing": value} if isinstance(value, bool) else {},
    "progress_bar_refresh_rate": lambda value: {"enable_progress_bar": False} if value == 0 else {},
    "reload_dataloaders_every_epoch": lambda value: {"reload_dataloaders_every_n_epochs": 1} if value else {},
    "replace_sampler_ddp": lambda value: {"use_distributed_sampler": value},
    "weights_summary": lambda value: {"enable_model_summary": False} if value is None else {},
}
# The exact replacement of a value that became a callback or an argument elsewhere. `{}` stands for the value.
_REPLACEMENTS = {
    "accumulate_grad_batches": "`callbacks=[GradientAccumulationScheduler({})]`",
    "checkpoint_callback": "`callbacks=[{}]`",
    "multiple_trainloader_mode": "`CombinedLoader(loaders, mode={})`",
    "process_position": "`callbacks=[TQDMProgressBar(process_position={})]`",
    "progress_bar_refresh_rate": "`callbacks=[TQDMProgressBar(refresh_rate={})]`",
    "resume_from_checkpoint": "`trainer.fit(..., ckpt_path={})`",
    "weights_save_path": "`callbacks=[ModelCheckpoint(dirpath={})]`",
    "weights_summary": "`callbacks=[ModelSummary(max_depth=-1)]`",
}


@dataclass(frozen=True)
class TrainerTranslation:
    """The result of `translate_trainer`. `str()` writes today's call.

    Attributes:
        hardware: The six arguments that the Trainer shares with Fabric. Their objects are the Trainer's namesakes.
        keywords: The other arguments of today's Trainer.
        removed: The old arguments that ask for something which no argument of today's Trainer gives.
        notes: The old spellings, each with its replacement.
    """

    hardware: FabricArguments
    keywords: Kwargs
    removed: Kwargs
    notes: tuple[Note, ...]

    def __str__(self) -> str:
        return f"Trainer({format_keywords(**self.hardware.list_given(), **self.keywords)})"


def translate_trainer(
    arguments: Mapping[str, object], release: Release, overrides: Overrides | None = None, host: Host | None = None
) -> TrainerTranslation:
    """Translate the keywords of an old `Trainer(...)`. Every release's spellings are accepted, and so are today's.

    Raises:
        TypeError: If no release had one of the arguments, or an object has no translation.
        ValueError: If a value is unknown or asks for a feature that is gone, or if two arguments conflict.
    """
    given = dict(arguments)
    _check_names(given)
    _refuse_removed_features(given)
    hardware = translate_hardware(given, release, overrides or Overrides(), host)
    keywords: Kwargs = {}
    removed: Kwargs = {}
    notes = list(hardware.notes)
    for name, value in given.items():
        is_schedule = name == "accumulate_grad_batches" and isinstance(value, Mapping)
        if name not in REMOVED_ARGUMENTS and not is_schedule:
            if name not in HARDWARE_FLAGS and (value is not None or name in ("check_val_every_n_epoch", "logger")):
                keywords.setdefault(name, value)
        elif not is_default(name, value) and (value is not None or name == "weights_summary"):
            renamed = _RENAMES[name](value) if name in _RENAMES else {}
            keywords |= renamed
            removed |= {} if renamed else {name: value}
            advice = _REPLACEMENTS.get(name, "").format(format_source(value)) or REMOVED_ARGUMENTS[name]
            notes.append(
                Note("FC560", format_keywords(**{name: value}), quote_keywords(**renamed) if renamed else advice)
            )
    notes += _respell_values(keywords)
    return TrainerTranslation(hardware.arguments, _add_old_defaults(keywords, release), removed, tuple(notes))


def _check_names(given: Kwargs) -> None:
    for name in given.keys() - KNOWN_ARGUMENTS:
        advice = suggest_nearest(name, sorted(KNOWN_ARGUMENTS)) or "Releases before 1.0 are not supported."
        raise TypeError(f"Trainer() got an unexpected keyword argument {name!r}, which no 1.x release had. {advice}")
    if given.get("weights_summary") not in (None, *SUMMARY_DEPTHS):
        raise ValueError(f'{format_keywords(weights_summary=given["weights_summary"])} must be "top", "full" or None.')


def _refuse_removed_features(given: Kwargs) -> None:
    uses_apex = str(given.get("amp_backend")).lower() == "apex" and str(given.get("precision")) == "16"
    for name in ("truncated_bptt_steps", "ipus", *(["amp_backend"] if uses_apex else [])):
        if given.get(name):
            raise ValueError(
                f"{format_keywords(**{name: given[name]})} was removed from the Trainer, and fabric-compat does not "
                f"provide it. Use {REMOVED_ARGUMENTS[name]}."
            )


def _respell_values(keywords: Kwargs) -> list[Note]:
    """Replace the values that today's Trainer reads differently, and return notes on them."""
    notes = []
    if keywords.get("logger", True) is None:
        keywords["logger"] = False
        notes.append(Note("FC103", "logger=None", quote_keywords(logger=False)))
    if isinstance(old := keywords.get("profiler"), bool):
        keywords["profiler"] = "simple" if old else None
        notes.append(Note("FC103", format_keywords(profiler=old), quote_keywords(profiler=keywords["profiler"])))
    return notes


def _add_old_defaults(keywords: Kwargs, release: Release) -> Kwargs:
    defaults: Kwargs = {}
    if release.resets_cudnn_benchmark:
        defaults["benchmark"] = False
    if release.evaluates_under_no_grad:
        defaults["inference_mode"] = False
    if release.always_limits_epochs or (keywords.get("max_steps", -1) == -1 and "max_time" not in keywords):
        defaults["max_epochs"] = 1000
    if release.trains_at_least_one_epoch and "min_steps" not in keywords and "max_time" not in keywords:
        defaults["min_epochs"] = 1
    return keywords | {name: value for name, value in defaults.items() if name not in keywords}
