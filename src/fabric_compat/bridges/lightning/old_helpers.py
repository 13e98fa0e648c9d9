"""Removed helpers that programs imported beside Lite, and that nothing in today's Lightning can stand in for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import IO

from lightning.pytorch.loggers import Logger as LoggerOfOtherCopy
from pytorch_lightning.loggers import Logger

from fabric_compat.config.releases import choose_release
from fabric_compat.legacy.paths import resolve
from fabric_compat.serialization.loading import load_file_or_stream
from fabric_compat.serialization.saving import save_file

# Only ever used in annotations.
PLUGIN_INPUT = object
EPOCH_OUTPUT = list[object]


def atomic_save(checkpoint: object, filepath: str | os.PathLike[str]) -> None:
    save_file(checkpoint, filepath)


def load(path_or_url: str | os.PathLike[str] | IO[bytes], map_location: object = None) -> object:
    return load_file_or_stream(path_or_url, map_location)


def flatten_dict(source: dict[object, object], result: dict[object, object] | None = None) -> dict[object, object]:
    """Collect the leaves under their own keys, without the path that today's helper of this name puts in front."""
    result = {} if result is None else result
    for key, value in source.items():
        if isinstance(value, dict):
            flatten_dict(value, result)
        else:
            result[key] = value
    return result


def parse_gpu_ids(gpus: object, include_cuda: bool = False, include_mps: bool = False) -> list[int] | None:
    """Until 1.6 it took one argument and meant CUDA."""
    parse = resolve("lightning_fabric.utilities.device_parser:_parse_gpu_ids")
    ids: list[int] | None = None if gpus is None else parse(gpus, include_cuda or not include_mps, include_mps)
    return ids


def _forward_to_all(method: str) -> Callable[..., None]:
    def call(self: LoggerCollection, *args: object, **kwargs: object) -> None:
        for logger in self.loggers:
            getattr(logger, method)(*args, **kwargs)

    return call


@LoggerOfOtherCopy.register
class LoggerCollection(Logger):
    """Several loggers behind the interface of one."""

    def __init__(self, logger_iterable: Iterable[Logger]) -> None:
        self.loggers = self._logger_iterable = list(logger_iterable)

    def __getitem__(self, index: int) -> Logger:
        return self.loggers[index]

    def _join(self, attribute: str) -> str:
        parts = [str(getattr(logger, attribute)) for logger in self.loggers]
        return "_".join(parts if choose_release().release.repeats_equal_logger_names else dict.fromkeys(parts))

    @property
    def name(self) -> str:
        return self._join("name")

    @property
    def version(self) -> str:
        return self._join("version")

    @property
    def experiment(self) -> list[object]:
        return [getattr(logger, "experiment", None) for logger in self.loggers]

    log_metrics = agg_and_log_metrics = _forward_to_all("log_metrics")
    save = close = _forward_to_all("save")
    after_save_checkpoint = _forward_to_all("after_save_checkpoint")
    finalize = _forward_to_all("finalize")
    log_graph = _forward_to_all("log_graph")
    log_hyperparams = _forward_to_all("log_hyperparams")
    log_image = _forward_to_all("log_image")
    log_text = _forward_to_all("log_text")
