"""How `run` reports the evidence for a release."""

import sys

from support import execute, projects, run, write

project = projects.project


def test_run_names_the_evidence_in_one_line_without_torch_or_libcst(project):
    script = write(project / "a\nb" / "train.py", "def later():\n    import lightning_lite")
    expected = "fabric-compat: Lightning 1.8 behaviour (implied by `lightning_lite` in a\\nb/train.py:2)\n"
    assert run(script, cwd=project).stderr == expected
    code = """if True:
        import pathlib, sys
        from fabric_compat.config.releases import choose_release
        choice = choose_release(folders=[], read_pins=True, scripts=[pathlib.Path(sys.argv[1])])
        print(choice.release.name, {"torch", "libcst"} & set(sys.modules))
    """
    assert execute([sys.executable, "-c", code, script], project).stdout == "1.8 set()\n"
