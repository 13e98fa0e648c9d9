import pytest

from fabric_compat.config.sources import read_program
from fabric_compat.doctor.imports import find_imports
from support import write


@pytest.mark.parametrize(
    "code",
    ["import os; import model", "try: import model\nfinally: pass", "from . import(model)", "import os, \\\n model"],
)
def test_every_spelling_of_an_import_is_followed(tmp_path, code):
    script, model = write(tmp_path / "train.py", code), write(tmp_path / "model.py", "")
    assert list(read_program([script])) == [script, model]


def test_comments_and_prose_import_nothing(tmp_path):
    script = write(tmp_path / "train.py", '"""Users can\nimport this."""\n# import model\nimport yaml\n')
    write(tmp_path / "model.py", "import timm\n")
    assert find_imports([script]) == {"yaml": script}
