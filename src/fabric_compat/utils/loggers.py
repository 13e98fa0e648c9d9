"""Keep the rows of the loggers that were given to `Lite` when a run ends, is killed, or resumes."""

from __future__ import annotations

import csv
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from fabric_compat.utils import patches

_LOGGERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register_loggers(loggers: Iterable[object]) -> None:
    _LOGGERS.update({id(logger): logger for logger in loggers if hasattr(type(logger), "__weakref__")})


def flush_logs(loggers: Iterable[object] | None = None) -> None:
    """Write what these loggers, or by default all, have buffered. One that was never used creates no folder."""
    for logger in list(_LOGGERS.values()) if loggers is None else loggers:
        if getattr(logger, "_experiment", True) is not None and hasattr(logger, "save"):
            logger.save()


def continue_logs() -> None:
    """Make each `CSVLogger` that has yet to start append to its file, which it would otherwise delete."""
    for logger in list(_LOGGERS.values()):
        homes = (cls.__module__ for cls in type(logger).__mro__ if cls.__module__.endswith("fabric.loggers.csv_logs"))
        if (home := next(homes, None)) is None or logger._experiment is not None:
            continue
        writer_class = sys.modules[home]._ExperimentWriter
        if logger._version is None or not logger._fs.isfile(
            path := f"{logger.log_dir}/{writer_class.NAME_METRICS_FILE}"
        ):
            continue
        with patches.CSV_LOG.temporarily():
            patches.CSV_LOG.set_attribute(writer_class, "_check_log_dir_exists", lambda self: None)
            writer = logger.experiment
        if logger._experiment is not None:  # Only rank 0 gets one.
            with logger._fs.open(path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
