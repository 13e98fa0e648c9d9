"""NumPy 1.21, as training code used it."""

from importlib import import_module

import numpy as np
from recording import case, main

X = np.array([[3.0, 1.0, 2.5], [0.0, -4.0, 7.0]])


def describe(array):
    return [str(array.dtype), array.shape, array]


@case
def builtin_aliases():
    found = [np.float, np.int, np.complex, np.object, np.str, np.unicode]
    return [[alias.__name__ for alias in found], [str(X.astype(alias).dtype) for alias in (np.bool, np.long)]]


@case
def constants():
    names = "Inf Infinity infty PINF NINF NaN NAN PZERO NZERO".split()
    return {name: repr(getattr(np, name)) for name in names}


@case
def scalar_types():
    names = "float_ longfloat complex_ cfloat singlecomplex string_ unicode_ bool8 int0 uint0 object0".split()
    return {name: np.dtype(getattr(np, name)).char for name in names}


@case
def tables_of_types():
    kinds = {kind: [np.dtype(cls).char for cls in classes] for kind, classes in np.sctypes.items()}
    return [kinds, np.typeDict["float32"].__name__, describe(np.cast["f"]([1, 2])), describe(np.cast[np.int32](2.7))]


@case
def renamed_functions():
    return [
        [np.product(X[0]), np.cumproduct(X, axis=1), np.alltrue(X, axis=1), np.sometrue(X < 0), np.round_(X / 3, 2)],
        [np.trapz(X[0], x=[0, 1, 3]), np.mat("1 2; 3 4") * np.mat([[1], [2]]), np.lib.pad(X[0], 1, "edge")],
    ]


@case
def removed_functions():
    return [
        [np.asscalar(np.array([2])), np.msort(X), [np.alen(value) for value in (X, [1], 5, np.array(5), "abc")]],
        [describe(np.asfarray([1, 2], *dtype)) for dtype in ([], [np.float32], ["int8"])],
        [np.in1d(X, [1, 7]), np.in1d(X, [1, 7], invert=True), np.in1d(1, [1])],
    ]


@case
def errors_and_warnings():
    try:
        X.sum(axis=2)
    except np.AxisError:
        return [cls.__name__ for cls in (np.ComplexWarning, np.RankWarning, np.VisibleDeprecationWarning)]


@case
def modules_of_python():
    return [np.math.factorial(5), np.warnings.__name__]


@case
def private_modules():
    from numpy.lib.function_base import flip

    functions = {
        "arraypad": "pad",
        "arraysetops": "unique",
        "histograms": "histogram",
        "index_tricks": "ix_",
        "nanfunctions": "nanmean",
        "polynomial": "polyfit",
        "shape_base": "tile",
        "twodim_base": "triu",
        "type_check": "nan_to_num",
        "ufunclike": "isposinf",
        "utils": "info",
    }
    found = [getattr(import_module("numpy.lib." + module), name).__name__ for module, name in functions.items()]
    return [flip(X, 1), found, np.lib.arraysetops.isin(X, [1])]


@case
def interpolation():
    functions = [(np.percentile, 30), (np.nanpercentile, 30), (np.quantile, 0.3), (np.nanquantile, 0.3)]
    methods = ["linear", "lower", "higher", "midpoint", "nearest"]
    return [[function(X, q, axis=1, interpolation=method) for method in methods] for function, q in functions]


@case
def newshape():
    return [np.reshape(X, newshape=(3, 2)), np.reshape(a=X, newshape=-1, order="F")]


@case
def normed_histograms():
    options = [{"normed": True}, {"normed": False}, {"normed": True, "density": False}]
    return [
        [np.histogram(X, bins, **keywords) for bins in (3, [-4, 0, 1, 8]) for keywords in options],
        np.histogram2d(X[0], X[1], 2, normed=True)[0],
        np.histogramdd(X.T, 2, normed=False)[0],
    ]


@case
def binary_fromstring():
    pixels = np.fromstring(b"\x01\x02\xff", dtype=np.uint8, sep="")
    pixels[0] = 9
    return [pixels, np.fromstring(X.tobytes(), count=2), np.fromstring("ab", "uint8"), np.fromstring("1 2", sep=" ")]


@case
def stacked_iterators():
    functions = [np.vstack, np.hstack, np.dstack, np.column_stack]
    return [np.stack((row for row in X), axis=1), [function(dict(enumerate(X)).values()) for function in functions]]


main()
