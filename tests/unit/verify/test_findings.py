import shutil

from fabric_compat.cli._verify import _show_findings
from fabric_compat.config.releases import RELEASES, ReleaseChoice
from support import ROOT


def test_the_findings_of_another_script_are_not_blamed(tmp_path, capsys):
    for name in ("train.py", "other.py"):
        shutil.copy(ROOT / "examples" / "train.py", tmp_path / name)
    _show_findings(tmp_path, tmp_path, ReleaseChoice(RELEASES["1.6"], ""), ["train.py"], ("FC524",))
    output = capsys.readouterr().out
    assert ("train.py:" in output, "other.py:" in output) == (True, False)
