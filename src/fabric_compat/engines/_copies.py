"""A stub for old pickles, which name this module. The code is in `utils/classes.py`."""

from functools import partial

from fabric_compat.utils.moved import find_moved

__getattr__ = partial(find_moved, __name__)
