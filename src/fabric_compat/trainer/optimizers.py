"""Several optimizers under automatic optimization: which of them a batch belongs to."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from fabric_compat.trainer.state import OldState, get_state

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def take_frequencies(state: OldState, configuration: object) -> object:
    """Note each optimizer's `frequency`, and return the result of `configure_optimizers` without them."""
    state.frequencies, state.has_paired_schedulers = [], False
    if not isinstance(configuration, (list, tuple)) or not all(isinstance(entry, dict) for entry in configuration):
        return configuration
    state.has_paired_schedulers = True
    state.frequencies = [entry["frequency"] for entry in configuration if entry.get("frequency") is not None]
    if len(state.frequencies) not in (0, len(configuration)):
        raise ValueError("`configure_optimizers` gives a `frequency` to only some optimizers. Give one to each.")
    return [{key: value for key, value in entry.items() if key != "frequency"} for entry in configuration]


def find_active_optimizers(trainer: Trainer, batch_idx: int) -> Sequence[int]:
    """Return the indices of the optimizers whose turn it is."""
    if not (frequencies := get_state(trainer).frequencies):
        return range(len(trainer.optimizers))
    return [bisect_right(list(accumulate(frequencies)), batch_idx % sum(frequencies))]
