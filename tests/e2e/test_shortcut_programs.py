"""What the short path of an import must leave as it was."""

import pytest

from support import run, write

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


def test_an_import_leaves_the_garbage_collector_as_it_was(tmp_path):
    source = """
        import contextlib, gc, sys

        def state_after_import():
            with contextlib.suppress(KeyError):
                import lightning_fabric
            sys.modules.pop("lightning_fabric", None)
            return gc.isenabled(), gc.get_freeze_count() > frozen

        frozen = gc.get_freeze_count()
        print(*state_after_import())
        gc.freeze()
        print(*state_after_import())
        gc.disable()
        print(*state_after_import())
    """
    # A stand-in that fails, and that takes no time to import.
    write(tmp_path / "lightning_fabric.py", "import gc; print(gc.isenabled(), end=' '); raise KeyError")
    lines = run(write(tmp_path / "a.py", source), cwd=tmp_path).stdout.splitlines()
    assert lines == ["False True False", "False True True", "False False True"]
