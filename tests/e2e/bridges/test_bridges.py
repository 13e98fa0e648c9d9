"""How bridges are applied, shown on a small library of the tests' own. The real libraries have their own test files."""

import shutil
import sys

import pytest

from support import COMMAND, execute, run, write

LIBRARY = """
    import warnings

    def __getattr__(name):
        if name == "deprecated":
            return warnings.warn("of the library", stacklevel=2)
        if name == "lazy":
            return "today's"
        raise AttributeError(name)

    def area(width, height):
        return width * height

    def draw():
        return "today's"

    class Base:
        def __init__(self, *rest):
            self.rest = rest

    class Box:
        @classmethod
        def make(cls):
            return cls.__name__
"""
BRIDGES = """
    from fabric_compat.bridges import bridge_call, bridge_name
    from fabric_compat.bridges.table import bridge_module, bridge_result, has_keyword

    bridge_name("shapes:PI", use="`math.pi`")(lambda: 3.14)
    bridge_name("shapes:lazy", use="nothing")(lambda: "old")
    bridge_name("shapes:Box.size", use="`len(box)`")(lambda: lambda self: 4)
    bridge_name("shapes:Box.colour", use="`paint`")(lambda: property(lambda self: "red"))
    bridge_module("shapes.util", use="`math`")(lambda: {"E": 2.71})
    bridge_result("shapes:draw", use="`sketch`")(lambda today: "old")

    @bridge_call("shapes:area", use="`width, width`", old="area(side=...)", when=has_keyword("side"))
    def square(today, side):
        return today(side, side)

    @bridge_call("shapes:Box.__init__", use="no `verbose`", when=has_keyword("verbose"))
    def quiet(today, self, *args, verbose):
        today(self, *args)

    @bridge_call("shapes:Box.make", use="no `verbose`", when=has_keyword("verbose"))
    def make(today, cls, verbose):
        return today(cls)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    write(tmp_path / "site-packages" / "shapes" / "__init__.py", LIBRARY)
    write(tmp_path / "my_bridges.py", BRIDGES)
    return tmp_path


def run_program(project, source, *options, installed=""):
    write(project / "site-packages" / "installed.py", installed)
    write(project / "train.py", source)
    env = {"PYTHONPATH": str(project / "site-packages")}
    return run("--bridges", "my_bridges.py", *options, "train.py", cwd=project, env=env)


def list_warnings(finished):
    assert finished.code == 0, finished.stderr
    lines = [line.rpartition("/")[2] for line in finished.stderr.splitlines() if "Warning: FC" in line]
    return [line.replace(" LiteDeprecationWarning:", "") for line in lines]


def test_the_program_gets_every_kind_and_is_warned_once_at_its_line(project):
    source = """\
        import shapes
        for _ in range(2):
            assert shapes.PI == getattr(shapes, "PI") == 3.14
            from shapes.util import E
            assert shapes.util.E == E == 2.71
            assert shapes.area(side=3) == 9
            assert shapes.Box().size() == 4
            assert shapes.Box().colour == "red"
            assert shapes.draw() == "old"
    """
    assert list_warnings(run_program(project, source)) == [
        "train.py:3: FC600 `shapes.PI` was removed from its library. Use `math.pi`.",
        "train.py:4: FC600 `shapes.util` was removed from its library. Use `math`.",
        "train.py:6: FC601 `area(side=...)` is no longer accepted by its library. Use `width, width`.",
        "train.py:7: FC600 `shapes.Box.size` was removed from its library. Use `len(box)`.",
        "train.py:8: FC600 `shapes.Box.colour` was removed from its library. Use `paint`.",
        "train.py:9: FC602 `shapes.draw` has another result in its library today, and is given the old one. "
        "Use `sketch`.",
    ]


def test_what_works_today_is_unchanged_and_silent(project):
    source = """
        import inspect, pickle, shapes

        class Both(shapes.Box, shapes.Base): ...

        assert shapes.area(2, 3) == 6 and shapes.lazy == "today's" and Both.make() == "Both"
        assert Both(1, 2).rest == (1, 2)
        assert str(inspect.signature(shapes.area)) == "(width, height)"
        assert pickle.loads(pickle.dumps(shapes.area)) is shapes.area
        assert "PI" not in dir(shapes) and not hasattr(shapes, "TAU")
    """
    assert list_warnings(run_program(project, source)) == []


def test_a_library_s_own_warning_still_names_its_caller(project):
    assert "train.py:2: UserWarning: of the library" in run_program(project, "import shapes\nshapes.deprecated").stderr


def test_bridged_methods_reach_subclasses(project):
    source = """
        import shapes

        class Both(shapes.Box, shapes.Base): ...

        assert Both(1, verbose=True).rest == (1,) and Both.make(verbose=True) == "Both"
    """
    assert len(list_warnings(run_program(project, source))) == 2


def test_a_library_that_asks_learns_that_a_name_is_gone(project):
    installed = """
        import contextlib, importlib.util, shapes

        found = [hasattr(shapes, "PI"), hasattr(shapes.Box, "size"), any(hasattr(shapes, key) for key in ["PI"])]
        try:
            from shapes import PI
            found.append(PI)
        except ImportError:
            pass
        try:
            from shapes.util import E
            found.append(E)
        except ImportError:
            pass
        with contextlib.suppress(AttributeError):
            found.append(shapes.PI)
    """
    for first in ("", "import shapes.util; shapes.PI"):
        source = f"{first}\nimport installed; assert installed.found == [False] * 3, installed.found"
        assert len(list_warnings(run_program(project, source, installed=installed))) == (2 if first else 0)


def test_an_old_package_gets_what_it_would_fail_without(project):
    installed = "import shapes\nfrom shapes.util import *\nvalues = [shapes.PI, E, shapes.area(side=2)]"
    source = "import installed\nassert installed.values == [3.14, 2.71, 4]"
    warnings = list_warnings(run_program(project, source, installed=installed))
    assert [warning[:16] for warning in warnings] == ["train.py:1: FC60"] * 3


def test_a_library_keeps_today_s_result_and_the_user_is_told(project):
    source = 'import installed\nassert installed.draw() == "today\'s"'
    (warning,) = list_warnings(run_program(project, source, installed="import shapes\ndraw = lambda: shapes.draw()"))
    assert warning.startswith("train.py:2: FC603 `shapes.draw` has another result")


def test_a_name_in_a_hydra_configuration_is_bridged(project):
    source = """
        from hydra.utils import get_object, instantiate

        assert get_object("shapes.PI") == 3.14
        assert instantiate({"_target_": "shapes.area", "side": 2}) == 4
        assert instantiate({"_target_": "shapes.draw"}) == "old"
    """
    assert len(list_warnings(run_program(project, source))) == 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_have_the_bridges_and_forks_warn_once_between_them(project, method):
    source = f"""
        import multiprocessing, shapes

        def read():
            assert shapes.PI == 3.14

        if __name__ == "__main__":
            for epoch in range(2):
                worker = multiprocessing.get_context("{method}").Process(target=read)
                worker.start()
                worker.join()
                assert worker.exitcode == 0
    """
    assert len(list_warnings(run_program(project, source))) == (1 if method == "fork" else 2)


def test_release_2_has_no_bridges(project):
    source = """
        import collections, numpy, shapes

        assert not any([hasattr(shapes, "PI"), hasattr(numpy, "float"), hasattr(collections, "Mapping")])
        assert shapes.draw() == "today's" and not hasattr(shapes.area, "__wrapped__")
    """
    assert list_warnings(run_program(project, source, "--lightning", "2")) == []


def test_install_bridges_what_is_imported_already_until_release_2_is_chosen(project):
    source = """
        import sys
        sys.path.insert(0, "site-packages")
        import fabric_compat, fabric_compat.bridges, numpy, shapes

        assert not hasattr(numpy, "float")
        fabric_compat.install("1.6")
        import my_bridges
        assert numpy.float is float and shapes.PI == 3.14 and shapes.draw() == "old"
        fabric_compat.install("2")
        assert not hasattr(numpy, "float") and not hasattr(shapes.Box, "size") and shapes.draw() == "today's"
        fabric_compat.install("1.7")
        assert shapes.area(side=2) == 4 and not hasattr(shapes.area.__wrapped__, "__wrapped__")
    """
    assert len(list_warnings(execute([sys.executable, write(project / "train.py", source)], project))) == 4


def test_the_table_imports_no_library(project):
    source = """
        import sys
        from fabric_compat.bridges.table import LIBRARIES, list_bridges

        assert list_bridges() and sys.modules.keys().isdisjoint(LIBRARIES)
        import yaml, numpy
        assert sys.modules.keys() & LIBRARIES.keys() == {"yaml", "numpy"}
    """
    assert list_warnings(run_program(project, source)) == []


def test_check_reads_a_user_s_bridges(project):
    shutil.rmtree(project / "site-packages")  # Inside the project, `check` would take it for the project's own.
    write(project / "train.py", "import pytorch_lightning, shapes\nshapes.area(side=shapes.PI)\nshapes.area(1, 2)")
    finished = execute([*COMMAND, "check", "--bridges", "my_bridges.py", "train.py"], project)
    assert [line.split(" `")[0] for line in finished.stdout.splitlines()] == [
        "train.py:2:1 FC601",
        "train.py:2:18 FC600",
    ]


def test_a_mistake_in_a_file_of_bridges_stops_the_command(project):
    write(project / "my_bridges.py", "from fabric_compat.bridges import bridge_name\nbridge_name('shapes.PI', use='')")
    finished = run_program(project, "print('started')")
    assert (finished.code, finished.stdout) == (2, "")
    assert "my_bridges.py raised ValueError: A bridge needs a target such as" in finished.stderr
