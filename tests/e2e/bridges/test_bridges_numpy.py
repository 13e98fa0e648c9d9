"""The bridges for NumPy give what the old release gave."""

import numpy
import pytest

from support import run, write
from support.bridging import Replay, list_unused_bridges, read_recording


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    return Replay("numpy_uses", tmp_path_factory.mktemp("numpy"))


@pytest.mark.parametrize("name", read_recording("numpy_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name)


@pytest.mark.skipif(numpy.lib.NumpyVersion(numpy.__version__) < "2.4.0", reason="This NumPy still has many old names.")
def test_every_bridge_is_used(replay):
    # NumPy 2 has these two again.
    assert list_unused_bridges("numpy", replay) == ["numpy.bool", "numpy.long"]


def test_replaced_functions_work_as_before_for_array_libraries(tmp_path):
    program = """
        import copy, inspect, json, pickle
        import numpy as np

        class Lazy:
            handled = {np.stack: "stack", np.percentile: "percentile", np.reshape: "reshape"}
            join = np.hstack

            def __array_function__(self, function, types, args, kwargs):
                return self.handled[function]

        assert pickle.loads(pickle.dumps(np.stack)) is copy.deepcopy(np.stack) is np.stack
        assert "axis" in inspect.signature(np.stack).parameters
        assert Lazy().join([[1], [2]]).tolist() == [1, 2]
        assert np.vstack(np.eye(2)).shape == (2, 2) and np.fromstring("1 2", float, -1, " ").tolist() == [1, 2]
        print("RESULT", json.dumps([np.stack([Lazy()]), np.percentile(Lazy(), 5), np.reshape(Lazy(), -1)]))
    """
    finished = run("--lightning", "1.7", write(tmp_path / "arrays.py", program), cwd=tmp_path)
    assert finished.result == ["stack", "percentile", "reshape"]
    assert "FC6" not in finished.stderr


@pytest.mark.full
def test_compiled_numpy_code_has_no_graph_break_and_no_warning(tmp_path):
    program = """
        import json, random
        import numpy as np, torch

        @torch.compile(backend="eager", fullgraph=True)
        def double(x):
            return torch.from_numpy(np.reshape(np.stack([x.numpy()] * 2), (-1,))) + random.randint(0, 0)

        print("RESULT", json.dumps(double(torch.arange(2)).tolist()))
    """
    finished = run("--lightning", "1.7", write(tmp_path / "compiled.py", program), cwd=tmp_path)
    assert finished.result == [0, 1, 0, 1]
    assert "FC6" not in finished.stderr
