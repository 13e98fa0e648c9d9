"""What we tell users about an old spelling. Warnings, `explain` and the reference all print these."""

from __future__ import annotations

from dataclasses import dataclass

# A code keeps its meaning for good, because users filter by it.
MESSAGES = {
    "FC100": "`{old}` is provided by fabric_compat. Use {new}.",
    "FC101": "`{old}` was removed. Use {new}.",
    "FC102": "`{old}` was removed, and cores now count from 0. Use {new}.",
    "FC103": "`{old}` is an old spelling. Use {new}.",
    "FC104": "`{old}` is an old strategy name. Use {new}.",
    "FC105": "`{old}`: a strategy is no longer a plugin. Use {new}.",
    "FC106": "`{old}` conflict, and `devices` is ignored. Use {new}.",
    "FC107": "`{old}` conflict, and `tpu_cores` is ignored. Use {new}.",
    "FC108": "`{old}` is ignored because a precision plugin is given. Use {new}.",
    "FC109": "`{old}` counts TPU cores from 1, and Fabric counts from 0. Use {new}.",
    "FC110": "`{old}` meant the CPU, where Fabric takes the best device it finds. Use {new}.",
    "FC111": "`{old}` spawned several devices, where Fabric runs the whole script again for each. Use {new}.",
    "FC112": "`{old}` did not do here what its name says. Use {new}.",
    "FC113": "`{old}` is no longer read by Lightning. Use {new}.",
    "FC114": "`{old}` is ignored because the strategy object names its devices. Use {new}.",
    "FC201": "`{old}` is not a Fabric strategy. Use {new}.",
    "FC202": "`{old}` is not a Fabric precision. Use {new}.",
    "FC203": "`{old}` is not a Fabric accelerator. Use {new}.",
    "FC204": "`{old}` has no counterpart in Fabric and is ignored. Use {new}.",
    "FC205": "`{old}` needed FairScale, and now shards its optimizer with torch alone. On Fabric use {new}.",
    "FC301": "`{old}` was renamed. Use {new}.",
    "FC302": "`{old}` stays on the CPU because of `--accelerator cpu`. Use {new}.",
    "FC303": "`{old}` gives every process the samples of rank 0, as it always did. Use {new}.",
    "FC304": "`{old}` is discarded when the loader is rebuilt, as it always was. Use {new}.",
    "FC305": "`{old}` loads nothing, as it always did: the keys are in another release's layout. Use {new}.",
    "FC401": "`{old}` now applies beside a strategy object; 1.8 and 1.9 dropped it. For their numbers use {new}.",
    "FC402": "`{old}` now keeps `devices`; 1.8 and 1.9 dropped it. For their numbers use {new}.",
    "FC403": "`{old}` now reaches the optimizer that steps; old releases lost the state. Nothing to change: {new}.",
    "FC404": "`{old}` is now copied for each spawned process; old releases shared it and applied every step once "
    "per rank. To get the trained weights use {new}.",
    "FC405": "`{old}` now unscales once; old releases unscaled again in `step()`. On Fabric use {new}.",
    "FC406": "`{old}` now keeps its batches; old releases dropped it and gave single samples. On Fabric use {new}.",
    "FC407": "`{old}` now stacks on a TPU as elsewhere; old releases concatenated there. For their shape use {new}.",
    "FC408": "`{old}` now reaches sharded gradients; old releases missed all or part of them. Use {new}.",
}
# Changed defaults: `explain` prints them, but a program that relies on one has spelled nothing wrongly.
ADVICE = frozenset({"FC110", "FC111", "FC112"})


@dataclass(frozen=True)
class Note:
    """A stable code, the old spelling, and the replacement (code in backticks, with words around it if need be)."""

    code: str
    old: str
    new: str

    @property
    def warns(self) -> bool:
        return self.code not in ADVICE

    def __str__(self) -> str:
        return f"{self.code} {MESSAGES[self.code].format(old=self.old, new=self.new)}"
