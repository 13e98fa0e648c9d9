"""Read only this rank's slice of a tensor, even if the tensor is fused from several."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from fabric_compat.strategies.shards import Window
from fabric_compat.weights.files.tensors import DTYPES, TensorEntry
from fabric_compat.weights.planning.fusion import spans
from fabric_compat.weights.planning.plan import OutputTensor

# The name in a file's header for each of torch's dtypes.
CODES = {f"torch.{name}": code for code, name in DTYPES.items() if code != "F4"}
ReadEntry = Callable[[TensorEntry, Window], Tensor]


@dataclass(frozen=True)
class ComputedTensor(OutputTensor):
    """A tensor that a function computes from others. Its one source only describes the result."""

    compute: Callable[[ReadEntry, Window], Tensor] = field(kw_only=True)


def get_torch_dtype(output: OutputTensor | TensorEntry) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[output.dtype])
    return dtype


class SliceReader(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path | None, Any] = {}

    def read(self, output: OutputTensor, window: Window) -> Tensor:
        if isinstance(output, ComputedTensor):
            return output.compute(self._read, window)
        if len(output.sources) == 1:
            return self._read(output.sources[0], window)
        result = torch.empty([span.stop - span.start for span in window], dtype=get_torch_dtype(output), device="cpu")
        rows = torch.arange(window[0].start, window[0].stop, device="cpu")
        per_group = output.shape[0] // output.groups
        group, within = rows // per_group, rows % per_group
        places = spans([source.shape[0] for source in output.sources], output.groups)
        for source, (start, stop) in zip(output.sources, places, strict=True):
            # Neighbouring rows of the fused tensor take neighbouring rows from each part.
            if len(own := ((start <= within) & (within < stop)).nonzero()[:, 0]):
                first = int(group[own[0]] * (stop - start) + within[own[0]] - start)
                result[own] = self._read(source, (slice(first, first + len(own)), *window[1:]))
        return result

    def _read(self, source: TensorEntry, window: Window) -> Tensor:
        if source.path not in self._files:
            self._files[source.path] = self.enter_context(safe_open(source.path, "pt"))
        file = self._files[source.path]
        tensor: Tensor = file.get_slice(source.key)[window] if window and source.size else file.get_tensor(source.key)
        return tensor
