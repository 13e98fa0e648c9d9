"""Transformer stacks whose layers were written before torch passed `is_causal` to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call
from fabric_compat.utils.types import Args

if TYPE_CHECKING:
    from torch.nn import Module, TransformerDecoder, TransformerEncoder


def _refuses(hint: str, keyword: str, args: Args, kwargs: dict[str, object]) -> bool:
    """Return whether a stack that uses torch's own `forward` is given a layer that does not accept the hint."""
    forward = getattr(args[1] if len(args) > 1 else kwargs.get(keyword), "forward", None)
    if not inspect.ismethod(forward) or not type(args[0]).forward.__module__.startswith("torch."):
        return False
    parameters = inspect.signature(forward).parameters
    return hint not in parameters and all(value.kind is not value.VAR_KEYWORD for value in parameters.values())


def run_encoder(
    self: TransformerEncoder,
    src: object,
    mask: object = None,
    src_key_padding_mask: object = None,
    is_causal: object = None,
) -> object:
    """Run the layers with the masks as they were given. `is_causal` is only a hint about `mask`."""
    for layer in self.layers:
        src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask)
    return src if self.norm is None else self.norm(src)


def run_decoder(
    self: TransformerDecoder,
    tgt: object,
    memory: object,
    tgt_mask: object = None,
    memory_mask: object = None,
    tgt_key_padding_mask: object = None,
    memory_key_padding_mask: object = None,
    tgt_is_causal: object = None,
    memory_is_causal: object = False,
) -> object:
    """Run the layers with the masks as they were given. The last two arguments are only hints about the masks."""
    padding = {"tgt_key_padding_mask": tgt_key_padding_mask, "memory_key_padding_mask": memory_key_padding_mask}
    for layer in self.layers:
        tgt = layer(tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, **padding)
    return tgt if self.norm is None else self.norm(tgt)


def replace_forward(
    run: Callable[..., object], today: Callable[..., None], self: Module, *args: object, **kwargs: object
) -> None:
    today(self, *args, **kwargs)
    self.forward = partial(run, self)  # Unlike a bound method, this can be pickled.


bridge_call(
    "torch.nn.modules.transformer:TransformerEncoder.__init__",
    old="a layer of TransformerEncoder without is_causal",
    use="`is_causal=False` as a parameter of the layer's `forward`",
    when=partial(_refuses, "is_causal", "encoder_layer"),
    checked=False,
)(partial(replace_forward, run_encoder))
bridge_call(
    "torch.nn.modules.transformer:TransformerDecoder.__init__",
    old="a layer of TransformerDecoder without tgt_is_causal",
    use="`tgt_is_causal=False` and `memory_is_causal=False` as parameters of the layer's `forward`",
    when=partial(_refuses, "tgt_is_causal", "decoder_layer"),
    checked=False,
)(partial(replace_forward, run_decoder))
