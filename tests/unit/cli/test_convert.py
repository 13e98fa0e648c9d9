"""`fabric-compat convert`."""

import os
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from fabric_compat.cli import main
from support.hf_folders import QKV, K, Q, V, contents, llama_weights, tensors_in, without_record, write_folder


@pytest.fixture(autouse=True)
def src(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "src")


def command(words, **options):
    return CliRunner().invoke(main, ["convert", *words.split()], catch_exceptions=False, **options)


def test_there_and_back(tmp_path, src):
    there = command("src [bold]dst --rules mindformers --qkv-concat --workers 2")
    assert (there.exit_code, there.stderr) == (0, "")
    assert there.stdout == "Wrote 19 tensors (6 fused, 7.1 kB) in 3 shards and 3 other files to [bold]dst\n"
    assert QKV in tensors_in(tmp_path / "[bold]dst")
    for rules in ("", "--rules mindformers"):
        assert command(f"[bold]dst back --reverse {rules}").stdout.startswith("Wrote 29 tensors (16 from fused ones")
        assert without_record(tmp_path / "back") == contents(src)


def test_a_terminal_gets_a_progress_bar():
    shown = command("src dst --rules litgpt", env={"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}).stderr
    assert "Writing" in shown
    assert "100%" in shown


def test_a_dry_run_lists_the_tensors_and_writes_nothing(tmp_path):
    write_folder(tmp_path / "odd", {**llama_weights(), "[red]x": llama_weights()[Q]})
    result = command("odd new/dst --rules mindformers --qkv-concat --dry-run")
    assert f"  {QKV} F32 [24, 12] <- {Q} + {K} + {V}" in result.stdout.splitlines()
    assert result.stdout.splitlines()[-1].startswith("Would write 20 tensors")
    assert result.stderr == "Warning: The rules (mindformers) do not know [red]x. They pass through.\n"
    assert sorted(os.listdir()) == ["odd", "src"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("src dst", "Pass --rules"),
        ("src dst --rules litgtp", "Did you mean 'litgpt'?"),
        ("src dst --rules mine.toml", "Cannot read mine.toml"),
        ("src dst --reverse --qkv-concat", "Leave out --qkv-concat"),
        ("src dst --reverse", "Pass a converted folder"),
        ("src dst --reverse --rules litgpt", "in Hugging Face's layout already"),
        ("src dst --rules litgpt --workers 0", "--workers"),
        ("src src --rules litgpt --dry-run", "would change the source"),
        (f"src {os.devnull}/dst --rules litgpt", "Cannot write"),
    ],
)
def test_an_error_is_one_message(words, message):
    result = command(words)
    assert (result.exit_code, result.stdout, os.listdir()) == (2, "", ["src"])
    assert message in result.stderr


def test_a_name_goes_to_the_hub_client(tmp_path, monkeypatch, src):
    def snapshot_download(name, **patterns):
        return {"owner/model": str(src)}[name]

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=snapshot_download))
    assert command("owner/model dst --rules mindformers --qkv-concat").exit_code == 0
    assert QKV in tensors_in(tmp_path / "dst")
    assert "no folder owner/other, and the hub did not give" in command("owner/other dst --rules litgpt").stderr
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "`hub` extra" in command("owner/model dst --rules litgpt").stderr
