"""Code that names a GPU. It works after a migration as it did before, so these findings are only advice."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.editing.calls import last_name, receiver

_ADVICE = "`to_device(...)` or `.to(fabric.device)`"
_CUDA_DEVICE = re.compile(r"[A-Za-z]{0,2}[\"']+(cuda(:.*)?|torch\.cuda\.\w+Tensor)[\"']+")
_TAKE_A_DEVICE = ("autocast", "device", "load", "set_default_device", "set_default_tensor_type", "to", "type")


@rule(cst.Call, "cuda")
def bare_cuda(call: cst.Call, context: Context) -> Iterator[Finding]:
    if receiver(call) is not None and not _is_guarded(call, context):
        yield context.finding(call.func, "FC534", _ADVICE)


@rule(cst.Arg)
def cuda_as_argument(argument: cst.Arg, context: Context) -> Iterator[Finding]:
    if "cuda" not in context.source.document.code:
        return
    call = context.source.parents[argument]
    keyword = last_name(argument.keyword)
    if not (
        keyword in ("device", "device_type", "map_location") or (not keyword and last_name(call) in _TAKE_A_DEVICE)
    ):
        return
    spellings = [getattr(value, "code", "") for value in context.values(argument.value)]
    if isinstance(argument.value, (cst.FormattedString, cst.BinaryOperation)):
        spellings = [context.source.code(getattr(argument.value, "left", argument.value))]
    if spellings and all(map(_CUDA_DEVICE.fullmatch, spellings)) and not _is_guarded(call, context):
        yield context.finding(argument.value, "FC534", _ADVICE)


@rule(cst.Attribute, "BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor")
def cuda_tensor_type(node: cst.Attribute, context: Context) -> Iterator[Finding]:
    if "torch.cuda" in context.paths(node.value) and not _is_guarded(node, context):
        yield context.finding(node, "FC534", _ADVICE)


def _is_guarded(node: cst.CSTNode, context: Context) -> bool:
    tests = (outer.test for outer in context.source.ancestors(node) if isinstance(outer, (cst.If, cst.IfExp)))
    return any(re.search(r"is_available|is_cuda", context.source.code(test)) for test in tests)
