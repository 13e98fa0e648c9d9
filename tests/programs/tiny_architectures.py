"""Tiny versions of transformers' architectures, each with a batch for it. Nothing in them is random."""

from typing import NamedTuple

import torch

VOCABULARY = 40
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {**TEXT, "intermediate_size": 24, "max_position_embeddings": 16}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
LAYERS = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "d_model": 16}
SEQ2SEQ = {
    **LAYERS,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
VISION = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
WAVES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "conv_dim": [8, 8],
    "conv_stride": [2, 2],
    "conv_kernel": [4, 4],
    "classifier_proj_size": 8,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}


class Architecture(NamedTuple):
    auto_class: str
    inputs: str
    options: dict


def _decoder(base=DECODER, **options):
    return Architecture("AutoModelForCausalLM", "tokens", {**base, **options})


def _encoder(base=ENCODER, **options):
    return Architecture("AutoModelForMaskedLM", "tokens", {**base, **options})


def _images(base=VISION, **options):
    return Architecture("AutoModelForImageClassification", "images", {**base, **options})


_DEEPSEEK = {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 8,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
ARCHITECTURES = {
    "llama": _decoder(tie_word_embeddings=True),
    "mistral": _decoder(),
    "qwen2": _decoder(),
    "qwen3": _decoder(),
    "gemma2": _decoder(),
    "phi3": _decoder(),
    "gpt2": _decoder(TEXT, n_positions=16),
    "gpt_neox": _decoder(ENCODER),
    "opt": _decoder(TEXT, ffn_dim=24, word_embed_proj_dim=8, max_position_embeddings=16),
    "bloom": _decoder(TEXT),
    "falcon": _decoder(TEXT),
    "mamba": _decoder({"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2}, state_size=4),
    "mixtral": _decoder(EXPERTS, num_local_experts=4),
    "qwen2_moe": _decoder(EXPERTS, num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8),
    "qwen3_moe": _decoder(EXPERTS, num_experts=4, moe_intermediate_size=8),
    "olmoe": _decoder(EXPERTS, num_experts=4),
    "gpt_oss": _decoder(EXPERTS, num_local_experts=4),
    "deepseek_v3": _decoder(ENCODER, num_key_value_heads=2, num_experts_per_tok=2, **_DEEPSEEK, **_LATENT),
    "bert": _encoder(),
    "roberta": _encoder(),
    "distilbert": _encoder(TEXT, hidden_dim=24),
    "albert": _encoder(embedding_size=8),
    "deberta-v2": _encoder(relative_attention=True),
    "modernbert": _encoder(cls_token_id=1, sep_token_id=2),
    "t5": Architecture("AutoModelForSeq2SeqLM", "tokens", {**T5, "decoder_start_token_id": 0}),
    "bart": Architecture("AutoModelForSeq2SeqLM", "tokens", {**SEQ2SEQ, "max_position_embeddings": 16}),
    "marian": Architecture("AutoModelForSeq2SeqLM", "tokens", {**SEQ2SEQ, "max_position_embeddings": 16}),
    "switch_transformers": Architecture(
        "AutoModelForSeq2SeqLM",
        "tokens",
        {**T5, "decoder_start_token_id": 0, "num_decoder_layers": 2, "num_experts": 8, "router_jitter_noise": 0.0}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "vit": _images(intermediate_size=24),
    "dinov2": _images(),
    "swin": _images({"image_size": 8, "patch_size": 2, "embed_dim": 8}, depths=[1, 1], num_heads=[2, 2], window_size=2),
    "convnext": _images({"patch_size": 2, "num_stages": 2}, hidden_sizes=[8, 16], depths=[1, 1]),
    "wav2vec2": Architecture("AutoModelForAudioClassification", "waves", WAVES),
    "hubert": Architecture("AutoModelForAudioClassification", "waves", WAVES),
    "whisper": Architecture(
        "AutoModelForSpeechSeq2Seq",
        "spectra",
        {**SEQ2SEQ, "num_mel_bins": 4, "max_source_positions": 4, "max_target_positions": 8},
    ),
}


def get_auto_class(name):
    import transformers

    return getattr(transformers, ARCHITECTURES[name].auto_class)


def save_tiny(name, folder, **changes):
    """Write a model with random weights as `save_pretrained` does, and return the folder."""
    import transformers

    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name].options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.update(changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        get_auto_class(name).from_config(config).save_pretrained(folder)
    return folder


def make_batch(name, step, shard, device="cpu"):
    """Return the keyword arguments with which the model computes its loss."""
    generator = torch.Generator().manual_seed(100 * step + shard)
    tokens, classes = torch.randint(3, VOCABULARY, (2, 5), generator=generator), torch.tensor([shard % 2, 1])
    batch = {
        "tokens": lambda: {"input_ids": tokens, "labels": tokens},
        "images": lambda: {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator), "labels": classes},
        "waves": lambda: {"input_values": torch.randn(2, 40, generator=generator), "labels": classes},
        "spectra": lambda: {"input_features": torch.randn(2, 4, 8, generator=generator), "labels": tokens},
    }[ARCHITECTURES[name].inputs]()
    return {key: value.to(device) for key, value in batch.items()}
