"""The names and modules that NumPy has removed."""

from __future__ import annotations

import math
import warnings
from importlib import import_module
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_alias, bridge_function, bridge_module, bridge_name

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, DTypeLike, NDArray


# The old names, by the module that has their successors.
_RENAMED = {
    "builtins": {**{name: name for name in ("float", "int", "complex", "object", "str")}, "unicode": "str"},
    "numpy": {
        **dict.fromkeys(("Inf", "Infinity", "infty", "PINF"), "inf"),
        **dict.fromkeys(("NaN", "NAN"), "nan"),
        "float_": "float64",
        "longfloat": "longdouble",
        "complex_": "complex128",
        "cfloat": "complex128",
        "singlecomplex": "complex64",
        "string_": "bytes_",
        "unicode_": "str_",
        "bool8": "bool_",
        "int0": "intp",
        "uint0": "uintp",
        "object0": "object_",
        "typeDict": "sctypeDict",
        "product": "prod",
        "cumproduct": "cumprod",
        "alltrue": "all",
        "sometrue": "any",
        "round_": "round",
        "trapz": "trapezoid",
        "mat": "asmatrix",
    },
    "numpy.exceptions": {
        name: name for name in ("AxisError", "ComplexWarning", "RankWarning", "VisibleDeprecationWarning")
    },
}
for _module, _names in _RENAMED.items():
    for _old, _new in _names.items():
        bridge_alias(f"numpy:{_old}", f"{_module}:{_new}")
bridge_alias("numpy.lib:pad", "numpy:pad")

# NumPy 2 has these two again, as scalar types of its own, so `check` does not report them.
bridge_name("numpy:bool", use="`bool`", checked=False)(lambda: bool)
bridge_name("numpy:long", use="`int`", checked=False)(lambda: int)

bridge_name("numpy:NINF", use="`-numpy.inf`", rewrite="-{numpy:inf}")(lambda: -math.inf)
bridge_name("numpy:PZERO", use="`0.0`", rewrite="0.0")(lambda: 0.0)
bridge_name("numpy:NZERO", use="`-0.0`", rewrite="-0.0")(lambda: -0.0)

bridge_name("numpy:math", use="`import math`", rewrite="math:")(lambda: math)
bridge_name("numpy:warnings", use="`import warnings`", rewrite="warnings:")(lambda: warnings)


def asscalar(a: NDArray[np.generic]) -> object:
    return a.item()


def asfarray(a: object, dtype: DTypeLike = float) -> object:
    import numpy

    return numpy.asarray(a, dtype if numpy.issubdtype(dtype, numpy.inexact) else float)


def alen(a: object) -> int:
    return len(a) if hasattr(a, "__len__") and getattr(a, "ndim", None) != 0 else 1


def in1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, invert: bool = False) -> object:
    import numpy

    return numpy.isin(ar1, ar2, assume_unique, invert).ravel()


def msort(a: ArrayLike) -> object:
    import numpy

    return numpy.sort(a, axis=0)


bridge_function("numpy:asscalar", asscalar, use="`a.item()`")
bridge_function("numpy:asfarray", asfarray, use="`numpy.asarray(a, dtype=float)`")
bridge_function("numpy:alen", alen, use="`len(a)`")
bridge_function("numpy:in1d", in1d, use="`numpy.isin(a, b).ravel()`")
bridge_function("numpy:msort", msort, use="`numpy.sort(a, axis=0)`")


@bridge_name(
    "numpy:sctypes",
    use="a list of the types, such as `[numpy.float16, numpy.float32, numpy.float64]`",
    rewrite=f"{{{__name__}:list_scalar_types}}()",
)
def list_scalar_types() -> dict[str, list[type]]:
    import numpy

    def list_types(*names: str) -> list[type]:
        return [getattr(numpy, name) for name in names if hasattr(numpy, name)]

    return {
        "int": list_types("int8", "int16", "int32", "int64"),
        "uint": list_types("uint8", "uint16", "uint32", "uint64"),
        "float": list_types("float16", "float32", "float64", "float128"),
        "complex": list_types("complex64", "complex128", "complex256"),
        "others": [bool, object, bytes, str, numpy.void],
    }


@bridge_name("numpy:cast", use="`numpy.asarray(a).astype(dtype)`", rewrite=f"{{{__name__}:build_casts}}()")
def build_casts() -> object:
    import numpy

    class Casts:
        def __getitem__(self, dtype: DTypeLike) -> object:
            return lambda a: numpy.asarray(a).astype(dtype)

    return Casts()


# These modules became private. Their public functions are all in `numpy` itself.
for _name in (
    *("arraypad", "arraysetops", "function_base", "histograms", "index_tricks", "nanfunctions", "polynomial"),
    *("shape_base", "twodim_base", "type_check", "ufunclike", "utils"),
):
    bridge_module(f"numpy.lib.{_name}", use="the same names from `numpy`", rewrite="numpy:")(
        lambda: import_module("numpy")
    )
