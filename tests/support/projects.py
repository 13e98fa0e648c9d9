"""A project folder whose files name a release."""

import pytest

from support import write

VARIABLE = "FABRIC_COMPAT_LIGHTNING"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "project"
    (folder / ".git").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.delenv(VARIABLE, raising=False)
    return folder


def configure(folder, release):
    write(folder / "pyproject.toml", f'[tool.fabric-compat]\nlightning = "{release}"\n')


def pin(folder, release):
    write(folder / "requirements.txt", f"pytorch-lightning=={release}.0\n")
