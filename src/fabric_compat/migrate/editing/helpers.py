"""The short helpers that a migration writes into the user's file, where no plain rewrite keeps the behaviour."""

from __future__ import annotations

from collections.abc import Collection

from fabric_compat.config.releases import Release
from fabric_compat.migrate.analysis.names import FABRIC
from fabric_compat.migrate.editing.editor import Helper
from fabric_compat.translate.flags import OLD_PRECISIONS, OLD_STRATEGIES
from fabric_compat.translate.spec import format_source

SAVE = Helper(
    "save_on_rank_zero",
    '''
    def save_on_rank_zero(fabric, content, filepath):
        """Unlike `Fabric.save`, this waits for no other rank and stores the content as it is."""
        if fabric.is_global_zero:
            fabric.strategy.checkpoint_io.save_checkpoint(content, filepath)
    ''',
)

PLAIN_KEYS = Helper(
    "without_wrapper_prefix",
    r'''
    def without_wrapper_prefix(state):
        """Lightning 1.5 to 1.7 wrote its wrapper's name before each key."""
        prefix = r"^((_module|_forward_module)\.(module\.)?|_original_module\.)"
        return {{re}.sub(prefix, "", key): value for key, value in state.items()}
    ''',
    ["re"],
)

FLOAT32 = Helper(
    "CastToFloat32",
    '''
    class CastToFloat32({Precision}):
        """Cast the model's floating inputs and outputs, as Lightning 1.x did at precision 32."""

        def convert_input(self, data):
            return {apply_to_collection}(data, {torch}.Tensor, lambda t: t.float() if t.is_floating_point() else t)

        convert_output = convert_input
    ''',
    [f"{FABRIC}.plugins.Precision", "lightning_utilities.core.apply_func.apply_to_collection", "torch"],
)

FLAGS_HELPER = "fabric_flags"
HELPER_NAMES = (SAVE.name, PLAIN_KEYS.name, FLOAT32.name, FLAGS_HELPER)

_MIXED = {16: OLD_PRECISIONS["16"], "16": OLD_PRECISIONS["16"], "bf16": OLD_PRECISIONS["bf16"]}
_SUFFIX = "_find_unused_parameters_false"
_RENAMED = {old: new for old, new in OLD_STRATEGIES.items() if not old.endswith(_SUFFIX)}


def make_flags_helper(release: Release, possible: Collection[str]) -> Helper:
    """Write `fabric_flags` with only the lines that are needed.

    `possible` has the flags that can be given, and "tpu".
    """
    parts = {
        """
        if gpus not in (None, 0, "0", []):
            accelerator, devices = "cuda" if accelerator in (None, "gpu") else accelerator, gpus
        """: bool({"gpus", "tpu_cores"} & set(possible)),
        """
        elif tpu_cores:
            accelerator, devices = "tpu", tpu_cores
        """: "tpu_cores" in possible,
        """
        if accelerator == "tpu" and (isinstance(devices, list) or "," in str(devices)):
            devices = [max(int(str(devices).strip("[], ")) - 1, 0)]  # Cores were counted from 1.
        """: "tpu" in possible,
        """
        if isinstance(plugins, str):
            strategy, plugins = plugins, None
        if any(hasattr(each, "precision") for each in (plugins if isinstance(plugins, list) else [plugins])):
            precision = None  # The plugin won.
        """: "plugins" in possible,
        """
        if devices is None and accelerator in (None, "auto") and num_nodes in (None, 1):  # It meant one CPU process.
            strategy = None if accelerator is None and strategy in ("ddp", "ddp_spawn", "dp") else strategy
            accelerator = "cpu"
        """: release.parallel_needs_accelerator,
        f"""
        if isinstance(strategy, str):
            strategy = strategy.lower().replace("{_SUFFIX}", "")
        """: "strategy" in possible,
        f"""
            strategy = {format_source(_RENAMED)}.get(strategy, strategy)
        """: "strategy" in possible and ("tpu" in possible or release.has_old_fabric),
        """
        accelerator = accelerator or ("tpu" if strategy == "xla" else None)
        """: "strategy" in possible and "tpu" in possible,
        f"""
        precision = {format_source(_MIXED)}.get(precision, precision)
        """: "precision" in possible,
        """
        if accelerator == "tpu" and str(precision).endswith("mixed"):
            precision = "bf16-true"
        """: "precision" in possible and "tpu" in possible,
        """
        if getattr(strategy, "accelerator", None):
            accelerator = "auto"  # The strategy object decides.
        """: "strategy with hardware" in possible,
        """
        flags.update(accelerator=accelerator or "cpu", devices=devices or "auto", num_nodes=num_nodes or 1)
        """: True,
        """
        if strategy is None and flags["num_nodes"] == 1:
            default = {Fabric}(**flags).strategy
            if default.world_size > 1 and not default.cluster_environment.creates_processes_externally:
                strategy = None if default.launcher.is_interactive_compatible else "ddp_spawn"
        """: (spawns := "no strategy" in possible and release.default_parallel_strategy == "ddp_spawn"),
        """
        precision = None if precision in (32, "32") else precision
        return dict(flags, strategy=strategy or "auto", precision=precision, plugins=plugins)
        """: True,
    }
    old = "".join(f", {name}=None" for name in ("gpus", "tpu_cores") if {"gpus", "tpu_cores"} & set(possible))
    head = f'''
    def {FLAGS_HELPER}(
        accelerator=None, strategy=None, devices=None, num_nodes=1, precision=32, plugins=None,
        {old[2:]}{", " if old else ""}**flags,
    ):
        """Fabric's arguments for flags in the spelling, and with the defaults, of Lightning 1.x."""'''
    body = "".join(part.rstrip() for part, is_needed in parts.items() if is_needed)
    return Helper(FLAGS_HELPER, head + body, [f"{FABRIC}.Fabric"] if spawns else [])
