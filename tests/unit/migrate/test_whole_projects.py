"""Linked files change together or not at all, share their helpers, and are found wherever they are."""

import json
import os
from pathlib import Path

import pytest

from support import write
from support.migrating import command, list_findings, tidy

IMPORT = "from pytorch_lightning.lite import LightningLite\n"
MAIN = f"{IMPORT}from util import keep\nkeep(LightningLite(accelerator='cpu'), x)\n"
UTIL = "def keep(owner, state):\n    owner.save(state, 'last.pt')\n"
SAVING = f"{IMPORT}LightningLite(accelerator='cpu').save(x, 'a.pt')\n"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "project" / ".git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def make(**files):
    for name, text in files.items():
        write(Path(f"{name.replace('__', '/').replace('/init', '/__init__')}.py"), text)


def read_all():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def migrate(*words):
    return command("migrate", "--write", "--lightning", "1.6", *(words or ["."]))


def test_a_linked_file_that_does_not_parse_keeps_its_program_as_it_is():
    make(main=MAIN, util=UTIL + "def (:\n", alone=f"{IMPORT}LightningLite(gpus=1)\n")
    result = migrate()
    assert (result.exit_code, Path("main.py").read_text()) == (2, MAIN)
    assert "these stay as they are: main.py" in result.stderr
    assert "Fabric(" in Path("alone.py").read_text()
    make(util=UTIL)
    assert migrate().exit_code == 0
    assert "save_on_rank_zero(owner, state" in Path("util.py").read_text()


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing", ["lightning_helpers.py", "util.py", "main.py"])
def test_a_failure_between_two_files_undoes_the_first(monkeypatch, failing, error):
    make(main=MAIN, util=UTIL)
    before, replace = read_all(), os.replace

    def fail(source, target):
        if Path(target).name == failing:
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail)
    assert migrate().exit_code != 0
    assert read_all() == before


@pytest.mark.parametrize("odd", ["try:\n    import yaml\nexcept ImportError :\n    pass\n", "\x0cx = 1\n"])
def test_layout_that_libcst_drops_is_kept(odd):
    make(main=odd + MAIN, util=UTIL)
    assert migrate().exit_code == 0
    assert odd in Path("main.py").read_text()


@pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner():
    make(main=SAVING)
    os.chown("main.py", 1234, 4321)
    migrate()
    assert (os.stat("main.py").st_uid, os.stat("main.py").st_gid, "Fabric" in Path("main.py").read_text()) == (
        1234,
        4321,
        True,
    )


def test_an_import_continued_with_a_backslash_links_its_file():
    make(
        main=MAIN.replace("util import", "util \\\n    import").replace("lite import", "lite \\\n    import"), util=UTIL
    )
    assert migrate().exit_code == 0
    assert "save_on_rank_zero" in Path("util.py").read_text()


def test_every_save_in_a_method_of_the_same_name_is_found():
    keeper = "class Keeper:\n    def save(self, step, owner):\n" + "        owner.save(step, 'a')\n" * 3
    make(main=f"{IMPORT}{keeper}Keeper().save(0, LightningLite(accelerator='cpu'))\n")
    assert migrate().exit_code == 0
    assert "owner.save(" not in Path("main.py").read_text()


@pytest.mark.parametrize(
    ("source", "is_reported"),
    [
        ("def hook(owner):\n    owner.save(state, place)", True),
        ("def hook(*given):\n    given[0].load(place)", True),
        ("getattr(box, 'engine').save(state, place)", True),
        ("import numpy\nnumpy.box.owner = lite\nnumpy.make().owner.save(state, place)", True),
        ("from PIL import Image\nImage.open(x).convert('L').save(target, 'PNG')", False),
        ("def hook(image):\n    image.save('a.png', 'PNG')", False),
        ("def hook(image):\n    image.save(place, format='PNG')", False),
    ],
)
def test_a_receiver_that_cannot_be_told_is_reported(source, is_reported):
    make(main=f"{IMPORT}lite = LightningLite(accelerator='cpu')\n{source}\n")
    assert bool(list_findings("--select", "FC514", ".")) == is_reported


def test_a_file_that_only_a_configuration_names_is_reported():
    make(main=SAVING, hooks="def keep(lite, state):\n    lite.save(state, 'a.pt')\n")
    assert [found["file"] for found in list_findings("--select", "FC514", ".")] == ["hooks.py"]


def test_a_word_that_contains_tpu_is_no_tpu():
    make(main=f"{IMPORT}names = 'output', 'outputs_dir'\nLightningLite(**flags)\n")
    assert migrate().exit_code == 0
    make(main=f"{IMPORT}names = 'tpu_spawn'\nLightningLite(**flags)\n")
    assert "FC555" in migrate().stdout


@pytest.mark.parametrize(
    ("files", "modules", "imports"),
    [
        ({"a": SAVING, "b": SAVING}, ["lightning_helpers.py"], {"a": "lightning_helpers", "b": "lightning_helpers"}),
        (
            {"train": "import pkg.engine\n" + SAVING, "pkg__init": "", "pkg__engine": SAVING, "setup": ""},
            ["pkg/lightning_helpers.py"],
            {"train": "pkg.lightning_helpers", "pkg/engine": "pkg.lightning_helpers"},
        ),
        (
            {"pkg__init": "", "pkg__a": "from .sub import b\n" + SAVING, "pkg__sub__init": "", "pkg__sub__b": SAVING},
            ["pkg/lightning_helpers.py"],
            {"pkg/a": ".lightning_helpers", "pkg/sub/b": "..lightning_helpers"},
        ),
        (
            {"one__train": SAVING, "two__train": SAVING},
            ["one/lightning_helpers.py", "two/lightning_helpers.py"],
            {"one/train": "lightning_helpers", "two/train": "lightning_helpers"},
        ),
    ],
)
def test_helpers_are_shared_from_a_place_that_each_file_can_import(files, modules, imports):
    make(**files)
    assert migrate().exit_code == 0
    assert sorted(name for name, text in read_all().items() if b"def save_on_rank_zero" in text) == modules
    for name, module in imports.items():
        assert f"from {module} import save_on_rank_zero\n" in Path(f"{name}.py").read_text()
    before = read_all()
    assert (migrate().exit_code, read_all()) == (0, before)


def test_an_edited_module_of_helpers_is_never_overwritten():
    make(a=SAVING, b=SAVING)
    migrate()
    edited = write(Path("lightning_helpers.py"), Path("lightning_helpers.py").read_text() + "MINE = 1\n").read_text()
    make(c=SAVING)
    assert migrate().exit_code == 0
    assert Path("lightning_helpers.py").read_text() == edited
    assert "from lightning_helpers_2 import" in Path("c.py").read_text()


def test_a_helper_does_not_take_a_name_of_the_script():
    make(
        main=f"{IMPORT}re = save_on_rank_zero = None\nlite = LightningLite()\n"
        "lite.save(x, 'a')\nlite.setup(net).load_state_dict(x)\n"
    )
    migrate()
    assert "lightning_re.sub(" in (text := Path("main.py").read_text())
    assert "\nlightning_save_on_rank_zero(lite, x, 'a')" in text


def test_a_link_out_of_the_project_is_read_and_not_written(root):
    shared = write(root.parent / "shared" / "util.py", UTIL)
    make(main=MAIN.replace("from util", "from common.util"))
    Path("common").symlink_to(shared.parent)
    result = migrate()
    assert (result.exit_code, shared.read_text(), "LightningLite" in Path("main.py").read_text()) == (2, UTIL, True)
    assert "a link leads to it from the project" in result.stderr
    assert migrate(".", shared.parent).exit_code == 0
    assert "save_on_rank_zero" in shared.read_text()


def test_what_is_not_read_is_named(root):
    make(main=SAVING)
    write(root.parent / "data" / "a.py", SAVING)
    Path("data").symlink_to(root.parent / "data")
    Path("loop.py").symlink_to("loop.py")
    Path("._main.ipynb").write_bytes(b"\x00\x05\x16\x07")
    result = migrate()
    assert result.exit_code == 0
    assert "data was not read: it is a link to a folder outside" in result.stderr
    assert "loop.py was not read" in result.stderr


def write_notebook(*sources):
    cells = [{"cell_type": "code", "source": source} for source in sources]
    return write(Path("a.ipynb"), json.dumps({"cells": cells}))


def read_cells():
    return [cell["source"] for cell in json.loads(Path("a.ipynb").read_text())["cells"]]


@pytest.mark.parametrize(
    "other",
    [
        "pip install x==1",
        "pip install x\ncd ..",
        " x = 1",
        "print('%d'\n  %n)",
        "for x in y:\n  !ls \\\n {x}\n  a, b = %sx ls",
        "f??",
    ],
)
def test_no_cell_hides_a_notebook(other):
    write_notebook(other, f"{IMPORT}%time LightningLite(gpus=1)")
    assert migrate().exit_code == 0
    assert read_cells() == [other, 'from lightning.fabric import Fabric\n%time Fabric(accelerator="cuda", devices=1)']


def test_a_cell_that_cannot_run_is_a_finding_and_the_rest_is_migrated():
    write_notebook("def (:", f"{IMPORT}LightningLite(gpus=1)")
    result = migrate()
    assert (result.exit_code, read_cells()[0], "Fabric(" in read_cells()[1]) == (1, "def (:", True)
    assert "(code cell 1, line 1)" in result.stdout


def test_a_script_that_a_cell_writes_is_a_program_of_its_own():
    script = f"{IMPORT}LightningLite('cpu', devices=2)"
    write_notebook("import os", f"%%writefile train.py\n{script}", "!python train.py")
    assert "(code cell 2, line 3)" in command("check", "--lightning", "1.6", ".").stdout
    assert migrate().exit_code == 0
    assert read_cells()[1] == tidy("""
        %%writefile train.py
        from lightning.fabric import Fabric
        Fabric(accelerator='cpu', devices=2, strategy="ddp_spawn")""")


def test_a_ported_script_does_not_hide_an_old_one_that_shares_its_helper():
    ported = "from fabric_compat import Lite\nfrom util import keep\nkeep(Lite(release='2'), x)\n"
    make(first=ported, main=MAIN, util=UTIL)
    write(Path("requirements.txt"), "pytorch-lightning==1.6.5\n")
    assert "Lightning 1.6 behaviour" in command("check", ".").stderr
