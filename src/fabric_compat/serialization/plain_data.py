"""The types in a checkpoint that are only data, under the names that pickles use for them."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import types
from typing import Any

import numpy as np

_CLASSES: tuple[Any, ...] = (
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset, range, slice),
    *(np.ndarray, np.matrix, np.recarray, np.record, np.ma.MaskedArray),
    *(np.dtype, *set(np.sctypeDict.values()), *{type(np.dtype(cls)) for cls in np.sctypeDict.values()}),
)


def plain_data() -> dict[str, Any]:
    names: dict[str, object] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in _CLASSES}
    for cls in (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath):
        names[f"pathlib.{cls.__name__}"] = names[f"{cls.__module__}.{cls.__name__}"] = cls
    names |= {"numpy.recarray": np.recarray, "numpy.ma.core.MaskedArray": np.ma.MaskedArray}
    names["numpy.ma.core._mareconstruct"] = np.ma.MaskedArray([]).__reduce__()[0]
    # NumPy 2 moved the functions that rebuild its values. A pickle names them by where they were when it was written.
    rebuilders = {
        "multiarray._reconstruct": np.zeros(1).__reduce__()[0],
        "multiarray.scalar": np.float64(0).__reduce__()[0],
        "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    }
    return names | {f"numpy.{core}.{name}": value for core in ("core", "_core") for name, value in rebuilders.items()}
