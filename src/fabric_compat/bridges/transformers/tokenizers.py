"""The methods and keywords that tokenizers lost in transformers 5."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fabric_compat.bridges.table import bridge_function, bridge_result, has_keyword
from fabric_compat.bridges.versions import limit_to_version
from fabric_compat.utils.types import Args, Kwargs

_TOKENIZER = "transformers.tokenization_utils_base:PreTrainedTokenizerBase"
# The options that `encode_plus` and `batch_encode_plus` took after the text, in their order.
_OPTIONS = (
    *("add_special_tokens", "padding", "truncation", "max_length", "stride", "is_split_into_words"),
    *("pad_to_multiple_of", "return_tensors", "return_token_type_ids", "return_attention_mask"),
    *("return_overflowing_tokens", "return_special_tokens_mask", "return_offsets_mapping", "return_length", "verbose"),
)


def _translate_options(
    *, pad_to_max_length: bool = False, truncation_strategy: str | None = None, **options: object
) -> dict[str, object]:
    """Replace the two old keywords, which today's tokenizers ignore without a word, by `padding` and `truncation`."""
    has_length, has_padding = options.get("max_length") is not None, options.get("padding", False) is not False
    if options.get("truncation") is None:
        # A length without `padding` turned truncation on, and took precedence over the old keyword.
        options["truncation"] = "longest_first" if has_length and not has_padding else truncation_strategy
    if pad_to_max_length and not has_padding:
        options["padding"] = "max_length" if has_length else "longest"
    return options


def apply_old_options(today: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    return today(*args, **_translate_options(**kwargs))


for _method, _spelling in (("__call__", "tokenizer"), ("encode", "tokenizer.encode")):
    bridge_result(
        f"{_TOKENIZER}.{_method}",
        old=f"{_spelling}(pad_to_max_length=..., truncation_strategy=...)",
        use='`padding="max_length"` and `truncation=...`',
        when=limit_to_version("transformers", (5, 0), has_keyword("pad_to_max_length", "truncation_strategy")),
    )(apply_old_options)


def _name_options(args: Args, kwargs: Kwargs) -> dict[str, object]:
    return _translate_options(**dict(zip(_OPTIONS[: len(args)], args, strict=True)), **kwargs)


def encode_plus(tokenizer: Any, text: object, text_pair: object = None, *args: object, **kwargs: object) -> object:
    options = _name_options(args, kwargs)
    if not (isinstance(text, str) or options.get("is_split_into_words")):
        # Today's tokenizers would take the tokens for a batch of texts.
        raise TypeError(
            f"`encode_plus` got a {type(text).__name__}, but transformers 5 cannot encode a list of tokens or ids. "
            "Pass the text, pass words with `is_split_into_words=True`, or install `transformers<5`."
        )
    return tokenizer(text, text_pair, **options)


def batch_encode_plus(
    tokenizer: Callable[..., object], batch_text_or_text_pairs: Iterable[object], *args: object, **kwargs: object
) -> object:
    return tokenizer(list(batch_text_or_text_pairs), **_name_options(args, kwargs))


bridge_function(f"{_TOKENIZER}.encode_plus", encode_plus, use="`tokenizer(text, text_pair)`")
bridge_function(f"{_TOKENIZER}.batch_encode_plus", batch_encode_plus, use="`tokenizer(texts)`")
