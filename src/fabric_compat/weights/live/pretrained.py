"""Build a pretrained transformers model on the meta device, with a note on each weight of where its values lie."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from fabric_compat.strategies.deepspeed.weights import suspend_partitioning
from fabric_compat.strategies.deferred.recipes import record_read
from fabric_compat.strategies.deferred.recording import record_construction
from fabric_compat.strategies.shards import Window
from fabric_compat.utils.types import Kwargs
from fabric_compat.weights.files.folder import CONFIG, Folder, read_folder
from fabric_compat.weights.files.hub import resolve_source
from fabric_compat.weights.files.text import format_some, format_value
from fabric_compat.weights.live.loading import plan_load
from fabric_compat.weights.live.slices import SliceReader
from fabric_compat.weights.live.targets import list_targets
from fabric_compat.weights.live.transformers_models import PreTrained, import_library
from fabric_compat.weights.planning.plan import OutputTensor
from fabric_compat.weights.planning.settings import Settings

# The options of `from_pretrained` that choose how the model is built, and are no entries of its config.
_BUILD_OPTIONS = ("attn_implementation", "experts_implementation", "dtype")


def build_pretrained(
    model_class: PreTrained,
    source: object,
    adapt: Callable[[PreTrained], Module] | None,
    options: Kwargs,
    device: torch.device,
) -> Module:
    """Return the model, which `adapt` has changed if it is given."""
    transformers = import_library("transformers", "`setup_pretrained`")
    build = getattr(model_class, "from_config", None) or getattr(model_class, "_from_config", None)
    if not isinstance(model_class, type) or build is None:
        raise TypeError(
            f"`setup_pretrained` takes a class such as `AutoModelForCausalLM` first, not {format_value(model_class)}."
        )
    folder, options = read_folder(resolve_source(source, "source")), dict(options)
    matching = {
        "replaces_head": bool(options.pop("ignore_mismatched_sizes", False)),
        "strict": bool(options.pop("strict", True)),
        "layers": options.get("num_hidden_layers"),
    }
    chosen = {name: options.pop(name) for name in _BUILD_OPTIONS if name in options}
    if chosen.get("dtype") == "auto":
        del chosen["dtype"]
    config = _read_config(getattr(model_class, "config_class", None) or transformers.AutoConfig, folder, options)
    config.name_or_path = str(source)
    with suspend_partitioning(), record_construction(device):
        model = build(config, **chosen)
        _record_weights(model, folder, matching)
        if model.can_generate() and (folder.path / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder.path)
        adapted = model if adapt is None else adapt(model)
    if not isinstance(adapted, Module) or (
        adapted is not model and adapted in model.modules() and not hasattr(adapted, "config")
    ):
        raise TypeError(f"adapt has to return the model, but returned {format_value(adapted)}.")
    return adapted


def _read_config(config_class: PreTrained, folder: Folder, changes: Kwargs) -> PreTrained:
    if folder.config is None:
        raise ValueError(f"There is no {folder.path / CONFIG}. Pass the folder that `save_pretrained` wrote.")
    if "quantization_config" in folder.config:
        raise ValueError(f"{folder.path} is quantized. Load it with `from_pretrained`, and pass it to `setup`.")
    read = partial(config_class.from_pretrained, folder.path, trust_remote_code=False)
    config = read()
    if unknown := [name for name in changes if not hasattr(config, name)]:
        raise TypeError(
            f"`setup_pretrained` got {format_some(unknown)}, which {type(config).__name__} does not have. It takes "
            f"entries of the config, {', '.join(_BUILD_OPTIONS)}, ignore_mismatched_sizes and strict. For other "
            "options, load the model with `from_pretrained`, and pass it to `setup`."
        )
    return read(**changes)


def _record_weights(model: Module, folder: Folder, matching: Kwargs) -> None:
    targets = list_targets(model, needs_memory=False)
    plan = plan_load(model, targets, folder, None, Settings(), reports_all=True, **matching)
    tensors = model.state_dict(keep_vars=True)
    for key, output in plan.sources.items():
        if tensors[key].is_meta:
            record_read(tensors[key], partial(_read_slice, output))
        else:
            tensors[key].detach().copy_(_read_slice(output, targets[key].window))


def _read_slice(output: OutputTensor, window: Window) -> Tensor:
    with SliceReader() as reader:
        return reader.read(output, window)
