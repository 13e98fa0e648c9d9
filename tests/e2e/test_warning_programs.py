"""Warnings in a program of its own: Python's options, filters, and several ranks."""

import re
import sys

import pytest

from support import execute, run, write

# Python's own filters. The cause is outside `__main__`, where Python hides a DeprecationWarning.

LIBRARY = """
    from fabric_compat.diagnostics.notes import Note
    from fabric_compat.diagnostics.warning import warn

    for _ in range(2):
        warn(Note("FC101", "gpus=1", "`devices=1`"))
    warn(Note("FC103", "precision=16", '`precision="16-mixed"`'))
"""
OURS = "fabric_compat.LiteDeprecationWarning"
BOTH = ["FC101", "FC103"]


def printed(finished):
    return re.findall(r"LiteDeprecationWarning: (FC\d+)", finished.stderr)


@pytest.mark.parametrize("through", ["-W", "PYTHONWARNINGS"])
@pytest.mark.parametrize(
    ("options", "code", "expected"),
    [
        ([], 0, BOTH),
        (["always"], 0, ["FC101", *BOTH]),
        (["ignore"], 0, []),
        (["error"], 1, ["FC101"]),
        (["ignore::UserWarning"], 0, BOTH),
        (["ignore::DeprecationWarning"], 0, []),
        (["error::DeprecationWarning"], 1, ["FC101"]),
        (["ignore:FC101"], 0, ["FC103"]),
        (["error:FC103"], 1, BOTH),
        ([f"ignore::{OURS}"], 0, []),
        ([f"error::{OURS}"], 1, ["FC101"]),
        ([f"ignore:FC101:{OURS}"], 0, ["FC103"]),
        ([f"ignore::{OURS}:library"], 0, []),
        ([f"ignore::{OURS}:elsewhere"], 0, BOTH),
        ([f"ignore::{OURS}:library:6"], 0, ["FC103"]),
        (["ignore", f"default::{OURS}"], 0, BOTH),
        (["error", f"ignore::{OURS}"], 0, []),
        ([f"error::{OURS}", "ignore:FC101"], 1, ["FC103"]),
        ([f"error::{OURS}", f"ignore:FC101:{OURS}"], 1, ["FC103"]),
    ],
    ids=str,
)
def test_pythons_options(tmp_path, through, options, code, expected):
    write(tmp_path / "library.py", LIBRARY)
    words = [f"-W{option}" for option in options if through == "-W"]
    variables = {"PYTHONWARNINGS": None if through == "-W" else ",".join(options)}
    finished = execute([sys.executable, *words, "-c", "import library"], tmp_path, env=variables)
    assert (finished.code, printed(finished)) == (code, expected), finished.stderr


@pytest.mark.parametrize(
    ("option", "first", "expected"),
    [
        ("", "warnings.simplefilter('ignore')", []),
        ("", "warnings.filterwarnings('ignore', category=DeprecationWarning)", []),
        ("", "warnings.filterwarnings('ignore', category=UserWarning)", BOTH),
        ("", "warnings.resetwarnings()", BOTH),
        (f"error::{OURS}", "warnings.simplefilter('ignore')", []),
    ],
)
def test_a_filter_that_the_program_set_before_importing_us_wins(tmp_path, option, first, expected):
    write(tmp_path / "library.py", LIBRARY)
    command = [sys.executable, "-c", f"import warnings; {first}; import library"]
    finished = execute(command, tmp_path, env={"PYTHONWARNINGS": option})
    assert (finished.code, printed(finished)) == (0, expected)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.full)])
@pytest.mark.slow
def test_an_old_program_on_two_processes_shows_each_warning_once_at_its_line(tmp_path, strategy):
    trainer = """
        from pytorch_lightning.lite import LightningLite
        from torch.utils.data import DataLoader

        class Trainer(LightningLite):
            def run(self):
                for epoch in range(2):
                    self.setup_dataloaders(DataLoader(range(4)), replace_sampler=True)

        def main(strategy):
            Trainer(strategy=strategy, devices=2, precision="bf16").run()
    """
    write(tmp_path / "trainer.py", trainer)
    write(tmp_path / "main.py", f"import trainer\nif __name__ == '__main__': trainer.main({strategy!r})")
    finished = run("main.py", cwd=tmp_path, env={"PYTHONWARNINGS": None})
    assert finished.code == 0, finished.stderr
    found = re.findall(r"(\w+\.py:\d+): LiteDeprecationWarning: (FC\d+)", finished.stderr)
    assert found == [("trainer.py:11", "FC100"), ("trainer.py:11", "FC103"), ("trainer.py:8", "FC301")]
    assert re.search(r"FC100 `pytorch_lightning\.lite\.LightningLite`.*from fabric_compat import Lite", finished.stderr)
