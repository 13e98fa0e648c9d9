"""`check` and `migrate` as commands: their options and output, and the files that they read and write."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ROOT, write
from support.migrating import command, list_findings

OLD = "# größer\nfrom pytorch_lightning.lite import LightningLite\n\nLightningLite(gpus=1)\n"
NEW = '# größer\nfrom lightning.fabric import Fabric\n\nFabric(accelerator="cuda", devices=1)\n'


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def script():
    return write(Path("train.py"), OLD)


def found(*words):
    return [(load["file"], load["code"]) for load in json.loads(command("check", "--format", "json", *words).stdout)]


def codes(*words):
    return [code for _, code in found(*words)]


def test_findings_and_exit_codes(script):
    result = command("check", ".")
    assert result.exit_code == 1
    assert (
        result.stdout.splitlines()[1]
        == 'train.py:4:1 FC101 `gpus=1` was removed. Use `accelerator="cuda", devices=1`. [automatic]'
    )
    assert "default behaviour" in result.stderr
    script.write_text(NEW)
    assert (command("check", ".").exit_code, command("check", ".").stdout) == (0, "")


def test_the_github_format_escapes_what_it_must():
    write(Path("a,b%.py"), OLD)
    assert command("check", "--format", "github", ".").stdout.startswith(
        "::warning file=a%2Cb%25.py,line=2,col=36,title=FC100::"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian.py"], "There is no file or folder 'trian.py'. Did you mean 'train.py'?"),
        (["--select", "FC1O1", "."], "--select: there is no code 'FC1O1'. Did you mean"),
        (["--lightning", "0.9", "."], "'0.9' is not a release that fabric-compat knows"),
    ],
)
def test_bad_arguments(script, words, message):
    result = command("check", *words)
    assert result.exit_code == 2
    assert message in result.stderr


def test_select_and_ignore(script):
    assert codes("--select", "fc101", ".") == ["FC101"]
    assert codes("--ignore", "FC101,FC5", ".") == ["FC100"]
    write(Path("pyproject.toml"), '[tool.fabric-compat]\nignore = ["FC100"]\nexclude = ["old/"]\n')
    write(Path("old/a.py"), OLD)
    assert found(".") == [("train.py", "FC101")]
    assert codes("--select", "FC100", ".") == ["FC100"]
    assert found("old/a.py") == []


@pytest.mark.parametrize("line", ['ignore = "FC100"', "exclude = 3", 'select = ["E501"]', "selct = []"])
def test_a_bad_setting_is_named(script, line):
    write(Path("pyproject.toml"), f"[tool.fabric-compat]\n{line}\n")
    result = command("check", ".")
    assert result.exit_code == 2
    assert "pyproject.toml" in result.stderr


@pytest.mark.parametrize(("comment", "left"), [("noqa", []), ("NOQA:E501, fc101", []), ("noqa: F401", ["FC101"])])
def test_noqa_silences_a_finding_and_its_fix(script, comment, left):
    script.write_text(OLD.replace("gpus=1)", f"gpus=1)  # {comment}"))
    assert codes(".") == ["FC100", *left]
    command("migrate", "--write", ".")
    assert ("gpus=1" in script.read_text()) == (not left)


def test_gitignore_and_environments_are_respected():
    for name in ("kept.py", "build/a.py", "src/b_old.py", "src/keep_old.py", "env/c.py"):
        write(Path(name), OLD)
    Path(".gitignore").write_bytes(b"\xef\xbb\xbfbuild/\r\n*_old.py\r\n")
    write(Path("src/.gitignore"), "!keep_old.py\n")
    write(Path("env/pyvenv.cfg"), "")
    assert {name for name, _ in found(".")} == {"kept.py", "src/keep_old.py"}
    assert {name for name, _ in found("src")} == {"src/keep_old.py"}
    assert {name for name, _ in found("build", "src/b_old.py")} == {"build/a.py", "src/b_old.py"}


def test_a_stale_pin_chooses_the_release_and_is_reported(script):
    write(Path("requirements.txt"), "torch\npytorch-lightning==1.6.5\n")
    result = command("migrate", "--write", ".")
    assert "Lightning 1.6 behaviour" in result.stderr
    assert result.stdout.startswith("requirements.txt:2:1 FC570 `==1.6.5` pins Lightning 1.x.")
    assert result.exit_code == 1


def test_a_todo_stays_a_finding_until_it_is_removed(script):
    script.write_text(OLD + "make().lite.save(x, y)\n")
    assert command("migrate", "--write", ".").stdout.startswith("train.py:7:1 FC514")
    assert codes(".") == ["FC514"]
    script.write_text(NEW + "make().lite.save(x, y)\n")
    assert codes(".") == []


def test_naming_a_gpu_is_only_advice(script):
    uses = [
        "x.cuda()",
        "x.to('cuda')",
        "torch.ones(1, device=f'cuda:{rank}')",
        "x.to(place)",
        "x.type(torch.cuda.FloatTensor)",
    ]
    guarded = "x.to('cuda' if torch.cuda.is_available() else 'cpu')\nprint('cuda')\n"
    script.write_text(f"{OLD}import torch\nplace = 'cuda:0'\n" + "\n".join([*uses, guarded]))
    assert [found["line"] for found in list_findings("--select", "FC534", ".")] == [7, 8, 9, 10, 11]
    assert (command("migrate", "--write", ".").exit_code, "TODO" in script.read_text()) == (0, False)


def test_noqa_in_a_string_silences_nothing(script):
    script.write_text(OLD.replace("gpus=1)", 'gpus=1), "# noqa"'))
    assert codes(".") == ["FC100", "FC101"]


def test_sarif_has_each_finding_with_its_rule_and_place():
    write(Path("a b.py"), OLD)
    (run,) = json.loads(command("check", "--format", "sarif", ".").stdout)["runs"]
    result = run["results"][1]
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "FC101"
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b.py"},
        "region": {"startLine": 4, "startColumn": 1},
    }


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (
            "requirements.txt",
            "pytorch-lightning==1.6.5  # why\r\ntorchmetrics<0.10\r\n",
            "lightning>=2.6  # why\r\ntorchmetrics>=1.6\r\n",
        ),
        ("environment.yml", "dependencies:\n  - pytorch-lightning=1.6.5=py_0\n", "dependencies:\n  - lightning>=2.6\n"),
        (
            "setup.py",
            "install_requires=['pytorch_lightning[extra] >=1.6, <1.7']",
            "install_requires=['lightning[extra] >=2.6']",
        ),
        (
            "pyproject.toml",
            '[tool.poetry.dependencies]\npytorch-lightning = "~1.6"\n',
            '[tool.poetry.dependencies]\nlightning = ">=2.6"\n',
        ),
    ],
)
def test_pins_are_updated_on_request(script, name, old, new):
    Path(name).write_bytes(old.encode())
    assert "--update-pins" in command("migrate", ".").stderr
    assert command("migrate", "--write", "--update-pins", ".").exit_code == 0
    assert (Path(name).read_bytes(), command("check", ".").exit_code) == (new.encode(), 0)


@pytest.mark.parametrize(("other", "path"), [(OLD + "def (:", "."), (OLD, "train.py")])
def test_a_pin_stays_while_any_file_needs_it(script, other, path):
    pins = write(Path("requirements.txt"), "pytorch-lightning==1.6.5\n")
    write(Path("other.py"), other)
    assert "the pins stay" in command("migrate", "--write", "--update-pins", path).stderr
    assert pins.read_text() == "pytorch-lightning==1.6.5\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "head"),
    [("utf-8", ""), ("utf-8-sig", ""), ("utf-16", ""), ("cp1252", ""), ("cp850", "# coding: cp850\n")],
)
@pytest.mark.parametrize("end", [None, -1])
def test_encoding_and_line_ends_are_kept(script, encoding, head, newline, end):
    script.write_text(head + OLD[:end], encoding, newline=newline)
    assert command("migrate", "--write", ".").exit_code == 0
    assert script.read_bytes() == (head + NEW[:end]).replace("\n", newline).encode(encoding)


def test_a_helper_takes_the_files_indentation_and_line_ends(script):
    source = OLD + "if 1:\n\tLightningLite().save(x, 'a')\n"
    script.write_text(source, newline="\r\n")
    command("migrate", "--write", ".")
    data = script.read_bytes()
    assert b"\r\n\t\tfabric.strategy.checkpoint_io" in data
    assert data.count(b"\n") == data.count(b"\r\n")


def test_mode_and_links_are_kept(script):
    script.chmod(0o751)
    Path("link.py").symlink_to(script)
    command("migrate", "--write", "link.py")
    assert (Path("link.py").is_symlink(), script.read_text(), script.stat().st_mode & 0o777) == (True, NEW, 0o751)


def test_a_failed_write_leaves_the_file_whole(script, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    result = command("migrate", "--write", ".")
    assert (result.exit_code, script.read_text(), sorted(os.listdir())) == (2, OLD, [".git", "train.py"])
    assert "train.py was left out: it cannot be written (No space left on device)" in result.stderr


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        pytest.param("a.py", OLD + "def (:\n", "it does not parse: invalid syntax (line 5)", id="syntax"),
        pytest.param("a.py", OLD + "(" * 100_000 + ")" * 100_000, "it is nested too deeply", id="brackets"),
        pytest.param("a.py", OLD + "+".join("1" * 100_000), "it is nested too deeply", id="operators"),
        pytest.param("a.py", OLD + "#" * 11 * 2**20, "it has more than 10 MiB of code", id="size"),
        pytest.param("a.ipynb", "{", "it is not valid JSON", id="json"),
        pytest.param("a.ipynb", "[]", "it is not a notebook of format 4", id="notebook"),
    ],
)
def test_a_bad_file_is_reported_and_the_rest_go_on(script, name, text, reason):
    Path(name).write_text(text)
    result = command("migrate", "--write", ".")
    assert (result.exit_code, script.read_text(), Path(name).read_text()) == (2, NEW, text)
    assert f"{name} was left out: {reason}" in result.stderr


def notebook(*sources):
    outputs = [{"output_type": "display_data", "data": {"application/json": {"source": "größer"}}}]
    cells = [{"cell_type": kind, "outputs": outputs, "source": text.splitlines(True)} for kind, text in sources]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"


def test_a_notebook_changes_in_its_code_cells_alone():
    def cells(first, second):
        magics = "!pip install x \\\n  y\n%matplotlib inline\nif 1:\n    files = !ls\nos.path?"
        return notebook(
            ("markdown", OLD), ("code", f"{magics}\n{first}"), ("code", "%%bash\nls ("), ("code", ""), ("code", second)
        )

    path = Path("train.ipynb")
    path.write_text(cells(OLD.splitlines()[1], "%%time\nLightningLite(gpus=1)  # größer"))
    (line,) = (
        load["line"] for load in json.loads(command("check", "--format", "json", "--select", "FC101", ".").stdout)
    )
    assert "gpus=1)  #" in path.read_text().splitlines()[line - 1]
    assert command("migrate", "--write", ".").exit_code == 0
    assert path.read_text() == cells(NEW.splitlines()[1], f"%%time\n{NEW.splitlines()[3]}  # größer")


def test_the_pre_commit_hook_names_the_command(script):
    (entry,) = (
        line[9:] for line in (ROOT / ".pre-commit-hooks.yaml").read_text().splitlines() if line.startswith("  entry: ")
    )
    assert command(*entry.split()[1:], script).exit_code == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "package",
    ["torch", pytest.param("lightning", marks=pytest.mark.full), pytest.param("transformers", marks=pytest.mark.full)],
)
def test_installed_trees_are_read_whole_and_not_changed(package):
    (folder,) = find_spec(package).submodule_search_locations
    result = command("migrate", "--jobs", "1", folder)
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
