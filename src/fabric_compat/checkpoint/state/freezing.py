"""Save which parameters are frozen, which no `state_dict` holds.

A restore repeats what the run had frozen or unfrozen. Any other difference may be meant, as in a second phase of
training, so it is only reported.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from fabric_compat.checkpoint.state.restore_plan import RestorePlan

# The names of each model's frozen parameters when a checkpoint first saw it.
_FROZEN_AT_START = cast("dict[Module, set[str]]", WeakIdKeyDictionary())


def _find_frozen(model: Module) -> set[str]:
    return {name for name, weight in model.named_parameters() if not weight.requires_grad}


def note_start(model: Module) -> None:
    if model not in _FROZEN_AT_START:
        _FROZEN_AT_START[model] = _find_frozen(model)


def describe_freezing(model: Module) -> dict[str, list[str]]:
    frozen = _find_frozen(model)
    return {"frozen": sorted(frozen), "changed": sorted(frozen ^ _FROZEN_AT_START[model])}


def plan_freezing(model: Module, place: str, saved: Mapping[str, Sequence[str]], plan: RestorePlan) -> None:
    weights, frozen, changed = dict(model.named_parameters()), set(saved["frozen"]), set(saved["changed"])
    if not weights.keys() >= frozen | changed:  # Another strategy has renamed the parameters.
        if changed:
            plan.report(f"requires_grad of {place}")
        return
    if others := sorted((frozen ^ _find_frozen(model)) - changed):
        plan.report(f"requires_grad of {len(others)} parameter(s) of {place}, such as {others[0]!r}")
    plan.add_change(lambda: [weights[name].requires_grad_(name not in frozen) for name in changed])
