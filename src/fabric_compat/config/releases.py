"""How each Lightning release behaved, and which one a program was written for.

Code asks a `Release` for a behaviour, never for its number.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fabric_compat.config.project import read_configured_release
from fabric_compat.config.series import list_series
from fabric_compat.config.settings import RELEASE_VARIABLE
from fabric_compat.config.trainer_behaviour import TrainerBehaviour, describe_trainer

__all__: list[str] = []

Start = Literal["popen", "spawn"]

# The children under which the old model wrappers kept the model. Their names start the keys of an old `state_dict`.
WRAPPER_CHILDREN = ("_module", "_forward_module", "_original_module")
# Each prefix that can stand before the model's own keys, and the `state_dict_prefix` of the releases that wrote it.
KEY_PREFIXES = {
    "": "",
    "_original_module.": "_forward_module.",
    "_forward_module.": "_forward_module.",
    "_forward_module.module.": "_forward_module.",
    "_module.": "_module.",
    "_module.module.": "_module.",
}
# Matches the longest of those prefixes. `migrate` writes this very text into users' files, so it must not change.
KEY_PREFIX_PATTERN = r"^((_module|_forward_module)\.(module\.)?|_original_module\.)"


@dataclass(frozen=True, repr=False)
class Release(TrainerBehaviour):
    """One row of the table. The defaults are Fabric 2's behaviour."""

    name: str
    # Whether `run` and `install` bring back what torch, NumPy and other libraries have removed since.
    has_bridges: bool = False
    # Whether a `Trainer` program expects a Trainer of 1.x. Under the default it may be written for today's.
    has_old_trainer: bool = False

    # The constructor
    default_accelerator: Literal["cpu", "auto"] = "auto"
    default_parallel_strategy: Literal["ddp", "ddp_spawn"] = "ddp"
    gpu_includes_mps: bool = True
    gpu_needs_devices: bool = False
    parallel_needs_accelerator: bool = False
    dp_on_cpu_is_ddp: bool = True
    cpu_devices_below_one_mean_one: bool = False
    counts_tpu_cores_from_one: bool = False
    launches_inside_a_slurm_task: bool = False
    detects_kubeflow: bool = False
    accepts_sharded: bool = True
    reads_backend_variable: bool = False
    resets_cudnn_flags: bool = False
    requires_run: bool = False
    has_old_fabric: bool = False
    errors: Literal["misconfiguration", "builtin", "both"] = "builtin"
    keeps_old_error_types: bool = False

    # The strategy's methods
    has_old_strategy_methods: bool = False
    all_reduce_leaves_sum: bool = False
    strategy_setup_returns_pair: bool = False
    always_sets_up_jointly: bool = False

    # Launching
    ranks_known_before_run: bool = True
    works_before_run: bool = False
    has_run_model_command: bool = False
    reseeds_on_start: tuple[Start, ...] = ()
    spawn_carries_generators: bool = True
    launch_draws_from_numpy: bool = False
    run_is_in_sharded_context: bool = False

    # Data
    requires_a_loader: bool = True
    picks_random_seed: bool = False
    seeds_workers_by_seed_sequence: bool = False
    rebuilds_every_loader: bool = False
    stores_loader_arguments: bool = False
    drops_plain_batch_sampler: bool = False
    shuffles_unshuffled_loaders: bool = False
    splits_sampler_output: Literal["never", "always", "if custom"] = "if custom"
    set_epoch: Literal["manual", "until called", "overwritten", "overwritten throughout"] = "overwritten throughout"

    # The model and the optimizer
    setup_returns_list: bool = False
    copies_weights_to_tpu_cores: bool = True
    module_is_ddp_wrapper: bool = False
    state_dict_prefix: Literal["", "_module.", "_forward_module."] = ""
    reads_every_key_layout: bool = True
    model_attributes: Literal["hidden", "read", "guarded"] = "guarded"
    attaches_lightning_module: bool = True
    calls_fabric_hooks: bool = True
    reapplies_compile: bool = True
    optimizer_class_prefix: Literal["Lite", "Fabric"] = "Fabric"
    zero_grad_leaves_zeros: bool = False
    step_returns_closure_value: bool = True
    consolidates_optimizer_state: bool = True

    # Precision
    casts_at_full_precision: bool = False
    double_converts_model: bool = True
    allows_plain_backward: bool = False
    precision_spelling: Literal["number", "text", "fabric"] = "fabric"

    # Faults of old releases that are fixed here. A program that one would have affected is told that its result
    # changes.
    lost_optimizer_state: bool = False
    shared_weights_under_spawn: bool = False
    unscaled_twice: bool = False
    dropped_precision_beside_strategy: bool = False
    dropped_devices_beside_no_gpus: bool = False
    concatenated_gathers_on_tpu: bool = False
    missed_sharded_gradients: bool = False

    def __repr__(self) -> str:
        return f"Release({self.name!r})"

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return release_named, (self.name,)


_V2 = Release("2")
_V19 = Release(
    "1.9",
    has_bridges=True,
    has_old_trainer=True,
    default_accelerator="cpu",
    counts_tpu_cores_from_one=True,
    detects_kubeflow=True,
    accepts_sharded=False,
    has_old_fabric=True,
    keeps_old_error_types=True,
    has_old_strategy_methods=True,
    all_reduce_leaves_sum=True,
    strategy_setup_returns_pair=True,
    has_run_model_command=True,
    ranks_known_before_run=False,
    works_before_run=True,
    run_is_in_sharded_context=True,
    picks_random_seed=True,
    seeds_workers_by_seed_sequence=True,
    rebuilds_every_loader=True,
    drops_plain_batch_sampler=True,
    set_epoch="overwritten",
    copies_weights_to_tpu_cores=False,
    reads_every_key_layout=False,
    model_attributes="read",
    calls_fabric_hooks=False,
    reapplies_compile=False,
    zero_grad_leaves_zeros=True,
    casts_at_full_precision=True,
    allows_plain_backward=True,
    precision_spelling="text",
    lost_optimizer_state=True,
    shared_weights_under_spawn=True,
    unscaled_twice=True,
    dropped_precision_beside_strategy=True,
    dropped_devices_beside_no_gpus=True,
    concatenated_gathers_on_tpu=True,
    missed_sharded_gradients=True,
)
_V18 = replace(
    _V19,
    name="1.8",
    default_parallel_strategy="ddp_spawn",
    accepts_sharded=True,
    requires_run=True,
    has_old_fabric=False,
    all_reduce_leaves_sum=False,
    always_sets_up_jointly=True,
    has_run_model_command=False,
    reseeds_on_start=("popen",),
    launch_draws_from_numpy=True,
    requires_a_loader=False,
    splits_sampler_output="always",
    set_epoch="manual",
    setup_returns_list=True,
    attaches_lightning_module=False,
    optimizer_class_prefix="Lite",
    precision_spelling="number",
)
_V17 = replace(
    _V18,
    name="1.7",
    launches_inside_a_slurm_task=True,
    reads_backend_variable=True,
    resets_cudnn_flags=True,
    errors="misconfiguration",
    ranks_known_before_run=True,
    shuffles_unshuffled_loaders=True,
    state_dict_prefix="_forward_module.",
    consolidates_optimizer_state=False,
    double_converts_model=False,
    dropped_precision_beside_strategy=False,
    dropped_devices_beside_no_gpus=False,
)
_V16 = replace(
    _V17,
    name="1.6",
    gpu_includes_mps=False,
    reseeds_on_start=("popen", "spawn"),
    spawn_carries_generators=False,
    stores_loader_arguments=True,
    splits_sampler_output="never",
    module_is_ddp_wrapper=True,
    state_dict_prefix="_module.",
    model_attributes="hidden",
)
_V15 = replace(
    _V16,
    name="1.5",
    gpu_needs_devices=True,
    parallel_needs_accelerator=True,
    dp_on_cpu_is_ddp=False,
    cpu_devices_below_one_mean_one=True,
    step_returns_closure_value=False,
)
DEFAULT = replace(
    _V18,
    name="default",
    has_old_trainer=False,
    requires_run=False,
    errors="both",
    strategy_setup_returns_pair=False,
    drops_plain_batch_sampler=False,
    set_epoch="until called",
    reads_every_key_layout=True,
)

# Lite came with 1.5, so the earlier releases differ from that one in their Trainer alone.
_BEFORE_LITE = [replace(_V15, name=name) for name in list_series("1.0", "1.4")]
RELEASES = {
    **{
        release.name: replace(release, **describe_trainer(release.name))  # type: ignore[arg-type]
        for release in (*_BEFORE_LITE, _V15, _V16, _V17, _V18, _V19)
    },
    "2": _V2,
    "default": DEFAULT,
}


@dataclass(frozen=True)
class ReleaseChoice:
    release: Release
    reason: str

    def describe(self) -> str:
        whose = "default" if self.release is DEFAULT else f"Lightning {self.release.name}"
        return f"{whose} behaviour ({self.reason})"

    def announce(self) -> None:
        """Say which release was chosen and why, on stderr so that the program's own output stays as it is."""
        if sys.stderr is not None:
            print(f"fabric-compat: {self.describe()}", file=sys.stderr, flush=True)


def release_named(value: object, place: str = "release") -> Release:
    """Look up `"1.6"`, `1.6`, `"1.6.5"`, `"2"`, `"2.6"` or `"default"`. `place` says where the value came from."""
    text = str(value).strip().lower()
    version = re.fullmatch(r"v?(?:(1\.\d+)|(2))(?:\.\w+)*", text)
    name = (version[1] or version[2]) if version else text
    if name not in RELEASES:
        raise ValueError(
            f"{place}: {value!r} is not a release that fabric-compat knows. Choose from {', '.join(RELEASES)}."
        )
    return RELEASES[name]


def choose_release(
    given: object = None,
    *,
    folders: Sequence[Path] | None = None,
    read_pins: bool = False,
    scripts: Sequence[Path] = (),
    sources: Mapping[Path, str] | None = None,
) -> ReleaseChoice:
    """Take the first of: `given`, the variable, `pyproject.toml`, the project's pins and spellings, the default.

    Spellings are looked for in `scripts` and the modules that they import, and in `sources`, which are already read.
    """
    if given is not None:
        return ReleaseChoice(release_named(given), "as requested")
    if value := os.environ.get(RELEASE_VARIABLE, "").strip():
        return ReleaseChoice(release_named(value, RELEASE_VARIABLE), f"from {RELEASE_VARIABLE}")
    folders = _list_program_folders() if folders is None else folders
    for folder in folders:
        if configured := read_configured_release(folder):
            place = f"[tool.fabric-compat] in {configured[1]}"
            return ReleaseChoice(release_named(configured[0], place), f"from {place}")
    if not read_pins:
        return ReleaseChoice(DEFAULT, "no release is named or pinned")
    # Every process of a job imports this module, and only the commands come this far.
    from fabric_compat.config.evidence import infer_release
    from fabric_compat.config.sources import read_program

    name, reason = infer_release(folders, lambda: {**read_program(scripts), **(sources or {})})
    return ReleaseChoice(RELEASES[name], reason)


def _list_program_folders() -> list[Path]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return [Path(script).resolve().parent, Path.cwd()] if script else [Path.cwd()]
