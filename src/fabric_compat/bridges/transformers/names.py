"""The names that transformers has removed or moved."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from importlib.util import find_spec

from fabric_compat.bridges.table import bridge_alias, bridge_function, bridge_module, bridge_name, import_target


def _bridge_own_code(target: str, file: str, use: str) -> None:
    """Bridge a name with the class or function of the same name in a file of this folder."""
    name = target.replace(":", ".").rpartition(".")[2]
    ours = f"{__package__}.{file}:{name}"
    bridge_name(target, use=use, rewrite=ours)(partial(import_target, ours))


for _module in ("transformers", "transformers.optimization"):
    _bridge_own_code(
        f"{_module}:AdamW",
        "_adamw",
        "`torch.optim.AdamW` with `eps=1e-6` and `weight_decay=0.0` as defaults, whose steps differ slightly",
    )

for _name, _use in {
    "get_extended_attention_mask": "`transformers.masking_utils`",
    "invert_attention_mask": "`transformers.masking_utils`",
    "get_head_mask": "`[None] * num_hidden_layers`, and no `head_mask`",
}.items():
    _bridge_own_code(f"transformers.modeling_utils:ModuleUtilsMixin.{_name}", "_modeling", _use)

for _module in ("modeling_utils", "pytorch_utils"):
    _bridge_own_code(
        f"transformers.{_module}:find_pruneable_heads_and_indices", "_modeling", "a copy of it in your own code"
    )
_bridge_own_code("transformers.pytorch_utils:torch_int_div", "_modeling", '`torch.div(a, b, rounding_mode="floor")`')
_bridge_own_code("transformers:top_k_top_p_filtering", "_modeling", "`TopKLogitsWarper` and `TopPLogitsWarper`")

# The names that each module has lost, with the modules that have them now.
_MOVED = {
    "modeling_utils": {
        **dict.fromkeys(("Conv1D", "apply_chunking_to_forward", "prune_linear_layer"), "transformers.pytorch_utils"),
        **dict.fromkeys(("ModelOutput", "replace_return_docstrings"), "transformers.utils"),
        "GenerationMixin": "transformers.generation",
        "PretrainedConfig": "transformers",
        "get_activation": "transformers.activations",
        "load_sharded_checkpoint": "transformers.trainer_utils",
    },
    "tokenization_utils": dict.fromkeys(
        ("BatchEncoding", "PreTrainedTokenizerBase", "TruncationStrategy"), "transformers.tokenization_utils_base"
    ),
    "file_utils": {"is_offline_mode": "huggingface_hub"},
    "utils": {"is_offline_mode": "huggingface_hub"},
}
for _module, _names in _MOVED.items():
    for _name, _successor in _names.items():
        bridge_alias(f"transformers.{_module}:{_name}", f"{_successor}:{_name}")
bridge_alias("transformers:LogitsWarper", "transformers:LogitsProcessor")


def is_tf_available() -> bool:
    return find_spec("tensorflow") is not None


for _module in ("transformers", "transformers.file_utils", "transformers.utils"):
    bridge_function(f"{_module}:is_tf_available", is_tf_available, use='`importlib.util.find_spec("tensorflow")`')


def _bridge_moved_module(old: str, new: str, **removed: str) -> None:
    """Bridge a module that has moved. `removed` has the targets of the names that it has lost since."""

    @bridge_module(f"transformers.{old}", use=f"`transformers.{new}`", rewrite={"*": f"transformers.{new}:", **removed})
    def read_contents() -> dict[str, object]:
        restored = {name: import_target(target) for name, target in removed.items()}
        return {**restored, **vars(import_module(f"transformers.{new}"))}


_bridge_moved_module("deepspeed", "integrations.deepspeed")
_bridge_moved_module("generation_stopping_criteria", "generation.stopping_criteria")
_bridge_moved_module(
    "generation_logits_process", "generation.logits_process", LogitsWarper="transformers:LogitsProcessor"
)
_bridge_moved_module(
    "generation_utils", "generation.utils", top_k_top_p_filtering=f"{__package__}._modeling:top_k_top_p_filtering"
)
