"""Python runs this when it starts with this folder on PYTHONPATH: in the script of `run`, and in all its children.

A child may be any interpreter, with or without fabric_compat, so the syntax here is as old as it can be.
"""

import os
import sys


def _start():  # type: () -> None
    from fabric_compat.config.settings import PLAIN_VARIABLE, PROBE_VARIABLE
    from fabric_compat.runner.failure_advice import advise_at_exit
    from fabric_compat.runner.imports import provide_old_paths

    if not os.environ.get(PLAIN_VARIABLE):
        provide_old_paths()
        advise_at_exit()
    if os.environ.get(PROBE_VARIABLE):
        from fabric_compat.verify.probe import watch

        watch()


_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_this_module = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to.

try:
    # The installation's own, which this file hides. If it is missing or fails, Python reacts as it would without us.
    __import__("sitecustomize")
finally:
    if sys.version_info >= (3, 10):  # noqa: UP036
        from importlib.util import find_spec

        # Only an interpreter without the package skips the hook. Any other failure ends the process, because Python
        # would only print it, and the program would then run with Lightning 2's behaviour.
        if find_spec("fabric_compat") is not None:
            try:
                _start()
            except Exception:
                import traceback

                traceback.print_exc()
                sys.stderr.write("fabric-compat: could not start, because of the error above. Reinstall it.\n")
                sys.stderr.flush()
                os._exit(1)
