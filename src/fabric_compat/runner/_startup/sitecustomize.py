"""Python runs this when it starts with this folder on PYTHONPATH: in the script of `run`, and in all its children.

A child may be any interpreter, with or without fabric_compat, so the syntax here is as old as it can be.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_this_module = sys.modules.pop(__name__)

try:
    try:
        __import__("sitecustomize")  # The installation's own, which this file hides.
    except ImportError:
        sys.modules[__name__] = _this_module
finally:
    try:
        from fabric_compat.runner._imports import provide_old_paths
    except (ImportError, SyntaxError):
        pass
    else:
        provide_old_paths()
