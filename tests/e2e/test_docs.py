"""The docs' examples run, their links lead somewhere, and their tables are those of the source.

A `python` block is a whole program. A `console` block is run beside a copy of `examples/`, and each line below a
command must be in that command's output. `sh` and `text` blocks are not run. A block below the comment
`<!-- full -->` is left to `make test-full`.

A page whose `python` block begins with a comment such as `# train.py` is a tutorial. That block is saved under its
name, and all the page's `console` blocks are run beside it, in order. Every page in `docs/start` is a tutorial.
"""

import ast
import doctest
import inspect
import os
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

from reference import up_to_date
from support import ROOT, execute, write

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def find_blocks(page, language):
    """Return each block of a page, and whether it is left to `make test-full`."""
    found = re.findall(rf"^(<!-- full -->\n)?```{language}\n(.*?)^```$", page.read_text("utf-8"), re.S | re.M)
    return [(block, bool(comment)) for comment, block in found]


def find_files(page):
    """Return the programs that a tutorial asks the reader to save, by name."""
    return {name[1]: block for block, _ in find_blocks(page, "python") if (name := FILE_NAME.match(block))}


def is_tutorial(page):
    return page.parent.name == "start" or bool(find_files(page))


def name_page(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


every_page = pytest.mark.parametrize("page", PAGES, ids=name_page)


def blocks(language):
    for page in PAGES:
        for index, (block, is_full) in enumerate([] if is_tutorial(page) else find_blocks(page, language)):
            marks = [pytest.mark.slow, *[pytest.mark.deepspeed] * ("deepspeed" in block), *[pytest.mark.full] * is_full]
            yield pytest.param(block, id=f"{name_page(page)}-{index}", marks=marks)


@pytest.mark.parametrize("program", list(blocks("python")))
def test_a_program_runs(tmp_path, program):
    finished = execute([sys.executable, write(tmp_path / "example.py", program)], tmp_path)
    assert finished.code == 0, finished.stderr


def check_session(tmp_path, session):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        finished = execute(["sh", "-c", command], tmp_path, env={"PATH": path})
        output = (finished.stdout + finished.stderr).replace(f"{tmp_path}/", "")
        assert "Traceback" not in output
        assert finished.code == 0 or shown, output
        assert [line for line in shown if line not in output.splitlines()] == [], output


@pytest.mark.parametrize("session", list(blocks("console")))
def test_a_command_prints_what_is_shown(tmp_path, session):
    check_session(tmp_path, session)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(is_tutorial, PAGES)), ids=name_page)
def test_a_tutorial_can_be_followed(tmp_path, page):
    for name, program in find_files(page).items():
        (tmp_path / name).write_text(program, encoding="utf-8")
    check_session(tmp_path, "".join(block for block, _ in find_blocks(page, "console")))


@every_page
def test_generated_tables_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert text == up_to_date(text), "run `python tests/reference.py`"


@every_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def source_texts():
    """Every string of the source, with the parts of one that spans lines joined."""
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in ROOT.glob("src/**/*.py"))
    return [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def test_the_messages_to_search_for_exist():
    quoted = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/guides/errors.md").read_text("utf-8"), re.MULTILINE)
    texts = "\n".join(map(str, source_texts()))
    assert quoted
    assert [message for message in quoted if message not in texts] == []


def test_the_architecture_guide_quotes_the_source():
    quoted = [block for block, _ in find_blocks(ROOT / "docs/project/architecture.md", "text")]
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("src/**/*.py"))
    assert quoted
    assert [code for code in quoted if code not in source] == []


@pytest.mark.parametrize(
    "package", re.findall(r"automodule:: (\S+)", (ROOT / "docs/reference/api.rst").read_text("utf-8"))
)
def test_the_api_reference_has_a_docstring_for_each_name(package):
    module = import_module(package)
    assert [name for name in module.__all__ if not inspect.getdoc(getattr(module, name))] == []


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>> " in path.read_text(encoding="utf-8")],
    ids=lambda path: "/".join(path.parts[-2:]),
)
def test_the_examples_in_docstrings_give_what_they_show(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(import_module(name))
    assert (failed, attempted > 0) == (0, True)


def test_the_files_that_the_architecture_guide_names_exist():
    named = re.findall(r"`([a-z_/]+/[\w/]+\.py)`", (ROOT / "docs/project/architecture.md").read_text("utf-8"))
    assert len(named) > 20
    assert [
        name for name in named if not any((root / name).exists() for root in (ROOT, ROOT / "src/fabric_compat"))
    ] == []
