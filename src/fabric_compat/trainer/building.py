"""Build the arguments of today's Trainer from a translation: its objects, and the callbacks of old flags."""

from __future__ import annotations

import os
from collections.abc import Iterable

import torch
from lightning.fabric.accelerators import find_usable_cuda_devices

from fabric_compat.accelerators.host import ThisHost
from fabric_compat.accelerators.xla import XLAAccelerator, is_tpu_simulated
from fabric_compat.bridges.lightning.clusters import adopt_environments, choose_environment
from fabric_compat.config.trainer_names import SUMMARY_DEPTHS
from fabric_compat.strategies.deepspeed.hardware import keep_deepspeed_on_cpu
from fabric_compat.trainer.state import OldState
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.result import FabricArguments
from fabric_compat.translate.spec import ObjectSpec
from fabric_compat.translate.trainer import TrainerTranslation
from fabric_compat.translate.trainer_objects import TRAINER_ATTRIBUTES
from fabric_compat.utils import patches
from fabric_compat.utils.classes import combine_classes
from fabric_compat.utils.extras import check_engine_installed
from fabric_compat.utils.types import Kwargs


def build_keywords(translation: TrainerTranslation, state: OldState) -> Kwargs:
    keywords = translation.keywords | _build_hardware(translation.hardware, state)
    if keywords.get("logger", not keywords.get("barebones")) is True and state.release.logs_to_tensorboard:
        job = state.package["plugins.environments:SLURMEnvironment"].job_id()
        root = keywords.get("default_root_dir") or os.getcwd()
        keywords["logger"] = state.package["loggers:TensorBoardLogger"](root, "lightning_logs", job)
    keywords["callbacks"] = _list_callbacks(keywords, state)
    if state.release.is_deterministic_in_cudnn_only:
        patches.CUDNN_DEFAULTS.set_attribute(
            torch.backends.cudnn, "deterministic", bool(keywords.pop("deterministic", False))
        )
    return keywords


def _build_hardware(arguments: FabricArguments, state: OldState) -> Kwargs:
    strategy, hardware = arguments.strategy, get_hardware(arguments.accelerator)
    if strategy.startswith("deepspeed") if isinstance(strategy, str) else strategy.is_a("DeepSpeedStrategy"):
        check_engine_installed("deepspeed")
        if hardware == "cpu":
            keep_deepspeed_on_cpu()
    keywords = {name: _build(value, state) for name, value in arguments.list_given().items()}
    if isinstance(arguments.accelerator, str) and hardware == "tpu" and is_tpu_simulated():
        keywords["accelerator"] = combine_classes(XLAAccelerator, state.package["accelerators:XLAAccelerator"])()
    plugins = keywords["plugins"] = [_build(plugin, state) for plugin in arguments.plugins]
    if not adopt_environments(plugins, keywords.get("strategy")) and hardware != "tpu":
        plugins.append(choose_environment(arguments, ThisHost(state.release)))
    if state.removed.get("auto_select_gpus") and hardware == "cuda" and isinstance(arguments.devices, int):
        keywords["devices"] = find_usable_cuda_devices(arguments.devices)
    return keywords


def _build(value: object, state: OldState) -> object:
    """Build the Trainer's namesake of a Fabric class, or return the program's own object with its changed parts."""
    if not isinstance(value, ObjectSpec):
        return value
    arguments = {name: _build(item, state) for name, item in value.arguments.items()}
    if value.source is not None:
        vars(value.source).update({TRAINER_ATTRIBUTES[name]: item for name, item in arguments.items()})
        return value.source
    if value.package == "strategies":
        arguments["precision_plugin"] = arguments.pop("precision", None)
    cls = state.package[f"{value.package}:{value.name}"]
    return cls(**{name: item for name, item in arguments.items() if item is not None})


def _list_callbacks(keywords: Kwargs, state: OldState) -> list[object]:
    stock, removed, given = state.package["callbacks"], state.removed, keywords.get("callbacks") or []
    callbacks = list(given) if isinstance(given, Iterable) else [given]

    def lacks(cls: type, switch: str) -> bool:
        return not (
            keywords.get("barebones")
            or keywords.get(switch) is False
            or any(isinstance(each, cls) for each in callbacks)
        )

    if (saver := removed.get("checkpoint_callback")) and saver not in callbacks:
        callbacks.append(saver)
    if removed.get("stochastic_weight_avg") and lacks(stock.StochasticWeightAveraging, ""):
        callbacks.insert(0, stock.StochasticWeightAveraging())
    if removed.get("log_gpu_memory") and keywords.get("accelerator") == "cuda" and keywords.get("logger") is not False:
        callbacks.append(stock.DeviceStatsMonitor())
    bar = state.package["callbacks.progress.progress_bar:ProgressBar"]
    if "progress_bar_refresh_rate" in state.given and any(isinstance(each, bar) for each in callbacks):
        keywords.pop("enable_progress_bar", None)  # The flag only concerned the default bar.
    if lacks(bar, "enable_progress_bar") and state.release.logs_to_tensorboard:
        callbacks.append(
            stock.TQDMProgressBar(removed.get("progress_bar_refresh_rate", 1), removed.get("process_position", 0))
        )
    if lacks(stock.ModelSummary, "enable_model_summary"):
        callbacks.append(stock.ModelSummary(SUMMARY_DEPTHS[removed.get("weights_summary", "top")]))
        keywords["enable_model_summary"] = False  # Or Lightning would report that it leaves out its own.
    return callbacks
