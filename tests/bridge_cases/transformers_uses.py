"""transformers 4.24, as training code used it."""

import copy
import pickle
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import transformers
from recording import case, main
from transformers import BertConfig, BertModel, BertTokenizer, BertTokenizerFast

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog sat ran on the mat ##s".split()
MASK = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]])


def train(make_optimizer):
    weight = torch.nn.Parameter(torch.linspace(-1, 2, 4, dtype=torch.float64))
    unused = torch.nn.Parameter(torch.ones(1))
    optimizer = make_optimizer([weight, unused])
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 9)

    def closure():
        optimizer.zero_grad()
        # The gradients are small enough for the place of `eps` to matter.
        loss = (weight.sin() * torch.logspace(-7, 0, 4, dtype=torch.float64)).sum()
        loss.backward()
        return loss

    for _ in range(5):
        loss = optimizer.step(closure)
        scheduler.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    state = pickle.loads(pickle.dumps(optimizer)).state_dict()
    settings = {name: optimizer.defaults[name] for name in ("lr", "betas", "eps", "weight_decay", "correct_bias")}
    return [weight, loss, state["state"], settings, sorted(state["param_groups"][0])]


@case
def adamw_with_defaults():
    return train(transformers.AdamW)


@case
def adamw_with_decay():
    from transformers.optimization import AdamW

    return [
        train(lambda params: AdamW(params, 0.1, (0.8, 0.9), 1e-8, 0.3, correct_bias=is_corrected))
        for is_corrected in (True, False)
    ]


def load_tokenizers():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS))
        return [cls.from_pretrained(folder) for cls in (BertTokenizer, BertTokenizerFast)]


@case
def encode_plus():
    return [
        [
            dict(tokenizer.encode_plus("a cat sat", "dogs ran", True, "max_length", True, 7, return_tensors="pt")),
            dict(tokenizer.encode_plus("a cat", None, max_length=6, pad_to_max_length=True)),
            tokenizer.encode_plus(["dogs", "ran"], is_split_into_words=True)["input_ids"],
        ]
        for tokenizer in load_tokenizers()
    ]


@case
def batch_encode_plus():
    return [
        [
            dict(tokenizer.batch_encode_plus(["a cat", "dogs ran on the mat"], pad_to_max_length=True)),
            dict(tokenizer.batch_encode_plus([("a cat", "sat"), ["dogs", "ran"]], padding=True)),
        ]
        for tokenizer in load_tokenizers()
    ]


@case
def old_padding_and_truncation():
    tokenizer = load_tokenizers()[0]
    options = [
        {"max_length": 7, "pad_to_max_length": True},
        {"max_length": 14, "pad_to_max_length": True, "truncation": True},
        {"max_length": 14, "pad_to_max_length": False},
        {"max_length": 14, "pad_to_max_length": True, "padding": True},
        {"max_length": 9, "truncation_strategy": "only_second"},
        {"max_length": 9, "truncation_strategy": "only_second", "padding": "max_length"},
    ]
    pair = ("a cat sat on", "the dog ran")
    return [[tokenizer(*pair, **keywords)["input_ids"], tokenizer.encode(*pair, **keywords)] for keywords in options]


def make_model(**settings):
    sizes = {"hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 4}
    return BertModel(BertConfig(vocab_size=8, **sizes, **settings))


@case
def attention_masks():
    encoder, decoder = make_model(), make_model(is_decoder=True)
    masks = [
        encoder.get_extended_attention_mask(MASK, MASK.shape, "cpu"),
        encoder.get_extended_attention_mask(MASK[None].bool(), (1, 2), dtype=torch.float16),
        decoder.get_extended_attention_mask(MASK, MASK.shape),
        decoder.get_extended_attention_mask(MASK, (2, 2)),
        encoder.invert_attention_mask(MASK),
    ]
    return [[str(mask.dtype), mask.min(), mask.bool().int()] for mask in masks]


@case
def head_masks():
    model = make_model()
    return [model.get_head_mask(None, 2), model.get_head_mask(MASK[0], 2), model.get_head_mask(MASK, 2, True)]


@case
def small_functions():
    from transformers.modeling_utils import find_pruneable_heads_and_indices
    from transformers.pytorch_utils import torch_int_div

    heads, indices = find_pruneable_heads_and_indices([1, 3, 4], 4, 2, {1})
    nothing = transformers.pytorch_utils.find_pruneable_heads_and_indices([], 2, 2, set())[1]
    logits = torch.tensor([[0.1, 2.0, 1.5, -1.0, 1.0]])
    options = [{}, {"top_k": 2}, {"top_p": 0.8}, {"top_p": 0.1, "min_tokens_to_keep": 2}]
    filtered = [transformers.top_k_top_p_filtering(logits, filter_value=-9.0, **keywords) for keywords in options]
    return [sorted(heads), indices, nothing, torch_int_div(torch.tensor([-7, 7]), 2), filtered]


@case
def moved_names():
    names = {
        "modeling_utils": "Conv1D apply_chunking_to_forward prune_linear_layer ModelOutput replace_return_docstrings"
        " GenerationMixin get_activation load_sharded_checkpoint",
        "tokenization_utils": "BatchEncoding PreTrainedTokenizerBase TruncationStrategy",
        "file_utils": "is_offline_mode",
        "utils": "is_offline_mode",
        "deepspeed": "is_deepspeed_zero3_enabled",
        "generation_logits_process": "LogitsProcessorList",
        "generation_stopping_criteria": "MaxLengthCriteria",
        "generation_utils": "GenerationMixin top_k_top_p_filtering",
    }
    return {
        module: [getattr(import_module("transformers." + module), name).__name__ for name in names[module].split()]
        for module in names
    }


@case
def base_classes():
    from transformers.generation_logits_process import LogitsWarper
    from transformers.modeling_utils import PretrainedConfig

    is_warper = issubclass(transformers.TopKLogitsWarper, transformers.LogitsWarper)
    return [issubclass(BertConfig, PretrainedConfig), is_warper, LogitsWarper is transformers.LogitsWarper]


@case
def tensorflow_is_missing():
    return [module.is_tf_available() for module in (transformers, transformers.utils, transformers.file_utils)]


main()
