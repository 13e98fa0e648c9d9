"""Run a program's cases, on the old libraries to record them or under `fabric-compat run` to test them.

This file also runs on Python 3.8, which the oldest libraries need.
"""

import json
import platform
import sys
import traceback
import warnings
from pathlib import Path

CASES = {}
LIBRARIES = ("torch", "torchvision", "torchmetrics", "numpy", "PIL", "matplotlib", "yaml", "transformers")


def case(function, name=None):
    """Register a function without arguments. It returns numbers, text, arrays, tensors or collections of those."""
    name = name or function.__name__
    assert name not in CASES, name
    CASES[name] = function
    return function


def to_plain(value):
    if hasattr(value, "tolist"):
        return to_plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    return value


def record(path):
    values = {name: to_plain(function()) for name, function in CASES.items()}
    versions = {name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())
    made_with = json.dumps({"python": platform.python_version(), **versions})
    path.write_text(f'{{"versions": {made_with}, "values": {{\n{rows}\n}}}}\n')


def report():
    values, errors = {}, {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, function in CASES.items():
            try:
                values[name] = to_plain(function())
            except Exception:
                errors[name] = traceback.format_exc()
    warned = [str(warning.message) for warning in caught]
    print("RESULT", json.dumps({"values": values, "errors": errors, "warnings": warned}))


def main():
    if sys.argv[1:] == ["--record"]:
        record(Path(sys.argv[0]).with_suffix(".json"))
    else:
        report()
