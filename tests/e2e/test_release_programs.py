"""Which release a program gets under `run`."""

import pytest

from support import projects, run, write
from support.projects import VARIABLE, configure, pin

pytestmark = pytest.mark.slow

project = projects.project


def test_each_source_outranks_the_next_and_says_so(project, monkeypatch):
    script = write(project / "show.py", f"import os; print(os.environ[{VARIABLE!r}])")

    def said(*options):
        finished = run(*options, script, cwd=project)
        return finished.stdout.strip(), finished.stderr.removeprefix("fabric-compat: ")

    assert said() == ("default", "default behaviour (no release is named or pinned)\n")
    pin(project, "1.5")
    assert said() == ("1.5", "Lightning 1.5 behaviour (pinned by ==1.5.0 in requirements.txt:1)\n")
    configure(project, "1.6")
    assert said() == ("1.6", "Lightning 1.6 behaviour (from [tool.fabric-compat] in pyproject.toml)\n")
    monkeypatch.setenv(VARIABLE, "1.7")
    assert said() == ("1.7", f"Lightning 1.7 behaviour (from {VARIABLE})\n")
    assert said("--lightning", "1.8") == ("1.8", "Lightning 1.8 behaviour (from --lightning)\n")


def test_the_class_outranks_the_command_and_install_outranks_the_variable(project):
    source = """
        import json, os, torch, fabric_compat
        os.environ["FABRIC_COMPAT_LIGHTNING"] = "1.8"
        fabric_compat.install(release="1.7")

        class Plain(fabric_compat.Lite):
            def run(self):
                return next(iter(self.setup(torch.nn.Linear(1, 1)).state_dict()))

        class Named(Plain, release="1.6"):
            pass

        print("RESULT", json.dumps([Plain().run(), Named().run()]))
    """
    finished = run("--lightning", "1.9", write(project / "train.py", source), cwd=project)
    assert finished.result == ["_forward_module.weight", "_module.weight"]
