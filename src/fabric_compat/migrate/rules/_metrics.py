"""Lite's own methods for metrics, which plain Fabric lacks."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from fabric_compat.migrate._rule import Context, Finding, rule
from fabric_compat.migrate.analysis.values import Defined
from fabric_compat.migrate.editing.calls import last_name, receiver

_INSTEAD = {
    "setup_metrics": "`.to(device)`, after which the sampler's repeated samples count",
    "gather_for_metrics": "`all_gather` on equal shapes, and drop the sampler's repeated samples yourself",
}


@rule(cst.Call, *_INSTEAD)
def metric_methods(call: cst.Call, context: Context) -> Iterator[Finding]:
    owner, advice = receiver(call), _INSTEAD.get(last_name(call.func) or "")
    if not (advice and owner and context.is_lite(owner)):
        return
    if not any(isinstance(value, Defined) for value in context.values(call.func)):
        yield context.finding(call.func, "FC500", advice)
