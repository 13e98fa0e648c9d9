"""Reading and completing DeepSpeed's configuration."""

import json

import pytest

from fabric_compat.strategies.deepspeed.config import MAX_CONFIG_BYTES, fill_defaults, read_config

pytestmark = pytest.mark.deepspeed


CONFIG = {"zero_optimization": {"stage": 2}, "note": "größer"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_file_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_config(path) == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param('{"a": 1,}', r"config\.json is not valid JSON: .*line 1", id="comma"),
        pytest.param("[]", "must be a JSON object", id="list"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        pytest.param(" " * (MAX_CONFIG_BYTES + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_configuration_file_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_config(tmp_path / "config.json")


def test_completing_a_configuration_keeps_what_the_user_wrote():
    given = {"gradient_clipping": 2.0, "train_batch_size": 32, "gradient_accumulation_steps": 2}
    result = fill_defaults(given, world_size=4)
    assert result.items() >= {**given, "train_micro_batch_size_per_gpu": 4}.items()
    assert fill_defaults(result, world_size=4) == result
