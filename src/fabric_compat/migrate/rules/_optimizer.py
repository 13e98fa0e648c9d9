"""`zero_grad`, whose default changed in torch 2, and the result of `step`."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rewrite_keywords, rule
from fabric_compat.migrate.analysis.program import parameter_order
from fabric_compat.migrate.analysis.values import UNKNOWN, Defined, Values
from fabric_compat.migrate.editing.calls import last_name, receiver


@rule(cst.Call, "zero_grad", programs="old")
def zero_grad(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if last_name(call.func) != "zero_grad" or owner is None or call.args or not context.release.zero_grad_leaves_zeros:
        return
    if not (context.facts.has_lite or context.facts.has_old_trainer):
        return
    inner = [wrapped.inner for wrapped in context.wrapped(owner, "optimizer") if wrapped.inner]
    methods: Values = context.values(call.func).union(
        *(context.program.member(value, "zero_grad") for optimizer in inner for value in context.values(optimizer))
    )
    own = [method.node for method in methods if isinstance(method, Defined)]
    if own and all(isinstance(method, cst.FunctionDef) and len(parameter_order(method)) < 2 for method in own):
        return  # The program's own method, whose calls to torch's are rewritten.
    may_be_own = bool(own) or (context.values(owner) == UNKNOWN and context.facts.mentions(r"def zero_grad\(\w+\)"))
    fix = rewrite_keywords(call, {}, {"set_to_none": "False"})
    yield context.finding(call, "FC524", "`set_to_none=False` for the old numbers", None if may_be_own else fix)


@rule(cst.Call, "step")
def result_of_step(call: cst.Call, context: Context) -> Iterator[Finding]:
    is_used = bool(call.args) and not isinstance(context.source.parents[call], cst.Expr)
    if is_used and not context.release.step_returns_closure_value and context.wrapped(receiver(call), "optimizer"):
        yield context.finding(call, "FC526", "`None` in place of its result, if the program relies on that")
