"""`zero_grad`, whose default changed in torch 2, and state that the old optimizer wrapper lost."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rewriting, rule
from fabric_compat.migrate.analysis.program import parameter_order
from fabric_compat.migrate.analysis.values import UNKNOWN, Defined, Values
from fabric_compat.migrate.editing.calls import last_name, receiver


@rule(cst.Call)
def zero_grad(call: cst.Call, at: Context) -> Iterator[Finding]:
    owner = receiver(call)
    if last_name(call.func) != "zero_grad" or owner is None or call.args or not at.release.zero_grad_leaves_zeros:
        return
    inner = [wrapped.inner for wrapped in at.wrapped(owner, "optimizer") if wrapped.inner]
    methods: Values = at.values(call.func).union(
        *(at.program.member(value, "zero_grad") for optimizer in inner for value in at.values(optimizer))
    )
    own = [method.node for method in methods if isinstance(method, Defined)]
    if own and all(isinstance(method, cst.FunctionDef) and len(parameter_order(method)) < 2 for method in own):
        return  # The program's own method, whose calls to torch's are rewritten.
    may_be_own = bool(own) or (at.values(owner) == UNKNOWN and at.facts.mentions(r"def zero_grad\(\w+\)"))
    fix = rewriting(call, {}, {"set_to_none": "False"})
    yield at.finding(call, "FC524", "`set_to_none=False` for the old numbers", None if may_be_own else fix)


@rule(cst.Call)
def lost_state(call: cst.Call, at: Context) -> Iterator[Finding]:
    if (
        last_name(call.func) == "load_state_dict"
        and at.release.lost_optimizer_state
        and at.wrapped(receiver(call), "optimizer")
    ):
        yield at.finding(call, "FC403", "a resumed run now continues where it stopped")
