"""Start a script with the old import paths, and pass the settings on to its child processes.

`utils/patches.py` lists everything that `run` and `install` change in other libraries, and `imports.py` applies it.
"""

from fabric_compat.runner.installing import install

__all__ = ["install"]
