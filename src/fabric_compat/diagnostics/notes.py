"""The message of each FC code. Warnings, `explain`, `check` and the manual all print these."""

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
    "FC306": "`{old}` bypasses DDP, as it always did: each rank keeps its own gradients, and the models drift apart "
    "unless the program averages them itself. Use {new}.",
    "FC320": "`{old}` runs in 32 bits, because `--accelerator cpu` has moved it off the GPU. Use {new}.",
    "FC321": "`{old}` is Lightning 2's own, because it was imported before `install`, so hooks, modes and numbers may "
    "differ. Use {new}.",
    "FC322": "`{old}` was removed from the Trainer, and is called as it was in 1.x. Use {new}.",
    "FC323": "`{old}` has no effect, as it never had in this release. Use {new}.",
    "FC324": "`{old}` has no effect on a Trainer. Use {new}.",
    "FC325": "`{old}` needed FairScale, and now runs as plain DDP: the numbers are the same, but each rank keeps the "
    "whole optimizer state. Use {new}.",
    "FC326": "`{old}` differs from the old release in a way that is not reproduced: {new}.",
    "FC401": "`{old}` now applies beside a strategy object; 1.8 and 1.9 dropped it. For their numbers use {new}.",
    "FC402": "`{old}` now keeps `devices`; 1.8 and 1.9 dropped it. For their numbers use {new}.",
    "FC403": "`{old}` now reaches the optimizer that steps; old releases lost the state. Nothing to change: {new}.",
    "FC404": "`{old}` is now copied for each spawned process; old releases shared it and applied every step once "
    "per rank. To get the trained weights use {new}.",
    "FC405": "`{old}` now unscales once; old releases unscaled again in `step()`. On Fabric use {new}.",
    "FC406": "`{old}` now keeps its batches; old releases dropped it and gave single samples. On Fabric use {new}.",
    "FC407": "`{old}` now stacks on a TPU as elsewhere; old releases concatenated there. For their shape use {new}.",
    "FC408": "`{old}` now reaches sharded gradients; old releases missed all or part of them. Use {new}.",
    "FC409": "`{old}` now joins torchrun's processes into one job; in 1.9 each trained alone. Use {new}.",
    "FC410": "`{old}` now clips the true gradients at precision 16; 1.4 clipped the scaled ones. Use {new}.",
    "FC411": "`{old}` now makes new optimizers; 1.1 went on with the first run's. For its momentum use {new}.",
    # Only `check` and `migrate` report the rest, except that a Trainer also warns with FC560 and FC561.
    "FC500": "`{old}` is not where plain Fabric code finds it. Use {new}.",
    "FC501": "`{old}` has no successor that can be imported. {new}",
    "FC502": "`{old}` has arguments that are no longer accepted in that form. Use {new}.",
    "FC503": "`{old}` has flags that are only known at run time. Use {new}.",
    "FC504": "`{old}` is constructed where it cannot be seen, and its flags and defaults change. Use {new}.",
    "FC505": "`{old}` cannot be rewritten: {new}",
    "FC510": "`{old}` has its arguments the other way round in Fabric. Use {new}.",
    "FC511": "`{old}` may not be reached by every rank, and Fabric's would wait for all. Use {new}.",
    "FC512": "`{old}` may hold what Fabric's `save` would convert or refuse. Use {new}.",
    "FC513": "`{old}` unpickled anything, and now admits only tensors. Use {new}.",
    "FC514": "`{old}` may be Lite's, whose `save` and `load` differ from Fabric's. Use {new}.",
    "FC520": "`{old}` went through torch's DDP wrapper, and `.module` is now the model. Use {new}.",
    "FC521": "`{old}` bypasses `forward`, which Fabric refuses or reroutes on several devices. Use {new}.",
    "FC522": "`{old}` was set on the wrapper alone, and now reaches the model. Use {new}.",
    "FC523": "`{old}` meets the old wrapper's prefix on each key, which Fabric's lacks. Use {new}.",
    "FC524": "`{old}` left zeros, so idle parameters kept moving; torch 2 leaves None. Use {new}.",
    "FC525": "`{old}` returned a list, and now returns a tuple. Use {new}.",
    "FC526": "`{old}` returned None, and now returns the closure's loss. Use {new}.",
    "FC530": "`{old}` cast the model's floats to float32, and Fabric leaves them as they are. Use {new}.",
    "FC531": "`{old}` is refused by Fabric in mixed precision. Use {new}.",
    "FC532": "`{old}` sees scaled gradients at precision 16. Use {new}.",
    "FC533": "`{old}` is no decorator at precision 32 and 64. Use {new}.",
    "FC534": "`{old}` ties the program to a GPU. Use {new}.",
    "FC540": "`{old}` is split over the ranks in another order by Fabric. Use {new}.",
    "FC541": "`{old}`: Fabric sets the sampler's epoch to the number of finished iterations over the loader, from 0. "
    "Use {new}.",
    "FC542": "`{old}`: Fabric gives its workers other `random` and torch streams. Use {new}.",
    "FC543": "`{old}` picked a random seed when it had none, and now takes 0. Use {new}.",
    "FC544": "`{old}` started from the global seed, and now continues the generators. Use {new}.",
    "FC550": "`{old}` was private, and has changed. Use {new}.",
    "FC551": "`{old}` is a name that Fabric uses itself. Use {new}.",
    "FC552": "`{old}` does not catch Fabric's errors. Use {new}.",
    "FC553": "`{old}` comes before the processes are launched, which Fabric refuses. Use {new}.",
    "FC554": "`{old}` was switched off by the old constructor, and now holds. Use {new}.",
    "FC555": "`{old}` works otherwise on plain Fabric: {new}. Adapt the code, or migrate with `--to lite`.",
    "FC556": "`{old}` was that of a single process until the launch, and is now true from the start. Use {new}.",
    "FC557": "`{old}` has ranks on the CPU, which today's torch can abort as they exit. Use {new}.",
    "FC558": "`{old}` now wins over Slurm's variables, so the ranks can differ. Use {new}.",
    "FC560": "`{old}` was removed from the Trainer. Use {new}.",
    "FC561": "`{old}` is no longer called by the Trainer. Use {new}.",
    "FC562": "`{old}` searched for unused parameters in the old Trainer. Use {new}.",
    "FC563": "`{old}` has other arguments in today's Trainer. Use {new}.",
    "FC564": "`{old}` is gone from the Trainer or its model. Use {new}.",
    "FC565": "`{old}` would give other numbers without an error. Use {new}.",
    "FC566": "`{old}` behaves otherwise in today's Trainer: {new}.",
    "FC567": "`{old}` relies on the Trainer to step several optimizers, which it no longer does. Use {new}.",
    "FC570": "`{old}` pins Lightning 1.x. Use {new}.",
    "FC571": "`{old}` pins an old torchmetrics. Use {new}.",
    "FC580": "`{old}` needs its release to give the old numbers. Use {new}.",
}
# The codes of bridges. The tens name the library, and the last digit says what has changed.
_BRIDGED = (
    *("its library", "torch", "torchvision", "torchmetrics", "NumPy", "Pillow", "matplotlib", "PyYAML"),
    *("transformers", "the standard library"),
)
_CHANGES = (
    "`{old}` was removed from LIBRARY. Use {new}.",
    "`{old}` is no longer accepted by LIBRARY. Use {new}.",
    "`{old}` has another result in LIBRARY today, and is given the old one. Use {new}.",
    "`{old}` has another result in LIBRARY today, and the old one is not restored. Use {new}.",
)
MESSAGES |= {
    f"FC6{tens}{digit}": change.replace("LIBRARY", library)
    for tens, library in enumerate(_BRIDGED)
    for digit, change in enumerate(_CHANGES)
}
# Changed defaults: `explain` prints them, but a program that relies on one has spelled nothing wrongly.
ADVICE = frozenset({"FC110", "FC111", "FC112"})


@dataclass(frozen=True)
class Note:
    """A stable code, the old spelling, and the replacement (code in backticks, with words around it if need be)."""

    code: str
    old: str
    new: str
    # What the program runs on today. A note about a Trainer names Lightning 2 in Fabric's place.
    successor: str = "Fabric"

    @property
    def warns(self) -> bool:
        return self.code not in ADVICE

    @property
    def message(self) -> str:
        return MESSAGES[self.code].replace("Fabric", self.successor).format(old=self.old, new=self.new)

    def __str__(self) -> str:
        return f"{self.code} {self.message}"
