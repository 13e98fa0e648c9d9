"""The bridges for transformers give what the old release gave."""

import pytest

from support import run, write
from support.bridging import Replay, list_unused_bridges, read_recording


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    pytest.importorskip("transformers", minversion="5")
    return Replay("transformers_uses", tmp_path_factory.mktemp("transformers"))


@pytest.mark.full
@pytest.mark.parametrize("name", read_recording("transformers_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name, tolerance=1e-12 if name.startswith("adamw") else 1e-6)


@pytest.mark.full
def test_every_bridge_is_used(replay):
    assert list_unused_bridges("transformers", replay) == []


@pytest.mark.full
def test_an_installed_package_does_not_see_the_removed_methods_of_tokenizers(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    write(tmp_path / "site-packages" / "probe.py", "def has(value, name): return hasattr(value, name)")
    program = """
        import json, sys
        sys.path.append("site-packages")
        from probe import has
        from transformers import PreTrainedTokenizerBase

        tokenizer = PreTrainedTokenizerBase(pad_token="[PAD]")
        found = [has(tokenizer, "encode_plus"), hasattr(tokenizer, "encode_plus"), tokenizer.pad_token]
        print("RESULT", json.dumps(found))
    """
    finished = run("--lightning", "1.7", write(tmp_path / "train.py", program), cwd=tmp_path)
    assert finished.result == [False, True, "[PAD]"]
