"""`fabric-compat run`: it is `python` plus the old import paths, in every process of the job."""

import json
import os
import shutil
import signal
import sys
import time
import venv
import zipapp

import pytest

from support import COMMAND, ROOT, Job, execute, run, write

pytestmark = pytest.mark.slow

STATE = """
    import json, signal, sys

    print(json.dumps({
        "argv": sys.argv,
        "path": sys.path,
        "main": [__name__, __package__, __spec__ and __spec__.name, globals().get("__file__"), sorted(globals())],
        "flags": [repr(sys.flags), sys.warnoptions, sys._xoptions, sys.stdout.write_through],
        "signals": [repr(signal.getsignal(each)) for each in sorted(signal.Signals)],
        "customised": getattr(sys.modules.get("sitecustomize"), "__file__", None),
        "torch": "torch" in sys.modules,
        "stdin": sys.stdin.read(),
    }))
"""
HAS_OLD_PATHS = "import importlib.util; print(importlib.util.find_spec('lightning_lite') is not None)"


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    return tmp_path


def same_as_python(*words, cwd, python=(), **options):
    """Run both ways, check that only our first line tells them apart, and return the result."""
    expected = execute([sys.executable, *python, *words], cwd, **options)
    actual = execute([sys.executable, *python, *COMMAND[1:], "run", *words], cwd, **options)
    errors = actual.stderr.splitlines()
    (ours,) = [index for index, line in enumerate(errors) if line.startswith("fabric-compat: ")]
    assert (actual.code, actual.stdout) == (expected.code, expected.stdout)
    assert errors[ours + 1 :] == expected.stderr.splitlines()
    return expected


@pytest.mark.parametrize(
    "words",
    [
        ["tools/state.py"],
        ["./tools/state.py", "--devices", "9", "--lightning=1.4", "-m", "--help", "--", "", "a b", "*", "é"],
        ["tools/state.py", "--", "-h"],
        ["--", "-dashed.py", "x"],
        ["link.py"],
        ["tools"],
        ["tools.pyz", "-m"],
        ["-m", "tools.state", "--accelerator", "none", "-m", "x"],
        ["-m", "tools"],
    ],
    ids=" ".join,
)
def test_the_script_sees_what_python_shows_it(project, words):
    for name in ("tools/state.py", "tools/__main__.py", "-dashed.py"):
        write(project / name, STATE)
    (project / "link.py").symlink_to("tools/state.py")
    zipapp.create_archive(project / "tools", project / "tools.pyz")
    assert json.loads(same_as_python(*words, cwd=project, stdin="typed\n").stdout)["stdin"] == "typed\n"


def test_a_script_on_stdin(project):
    finished = same_as_python("-", "x", cwd=project, stdin="import sys; print(sys.argv, sys.path)")
    assert finished.stdout.startswith("['-', 'x']")


@pytest.mark.parametrize("pythonpath", [None, "", os.pathsep, f"first{os.pathsep}{os.pathsep}/second"])
def test_pythonpath_keeps_its_meaning(project, pythonpath):
    script = write(project / "tools" / "state.py", STATE)
    assert same_as_python(script, cwd=project, env={"PYTHONPATH": pythonpath}).code == 0


@pytest.mark.parametrize("python", [["-uB", "-OO"], ["-s", "-b", "-W", "error::UserWarning", "-X", "utf8=1"]])
def test_options_of_the_interpreter_reach_the_script(project, python):
    assert same_as_python(write(project / "state.py", STATE), cwd=project, python=python).code == 0


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("import sys; sys.exit(7)", 7),
        ("import atexit, sys; atexit.register(print, 'bye'); sys.exit('reason')", 1),
        ("def fail():\n    raise KeyError('x')\nfail()", 1),
        ("def broken(:", 1),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_exit_codes_and_tracebacks(project, source, code):
    write(project / "train.py", source)
    assert same_as_python("train.py", cwd=project).code == code


def test_a_missing_module(project):
    assert "No module named absent" in same_as_python("-m", "absent", cwd=project).stderr


def test_signals_go_straight_to_the_script(project):
    source = """
        import os, signal, time
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"requeue"))
        print(os.getpid(), flush=True)
        time.sleep(60)
    """

    def wait_for(text):
        deadline = time.monotonic() + 30
        while text not in job.stdout:
            assert time.monotonic() < deadline, job.stderr
            time.sleep(0.02)

    with Job([*COMMAND, "run", write(project / "train.py", source)], project) as job:
        wait_for(f"{job.process.pid}\n")
        job.process.send_signal(signal.SIGUSR1)
        wait_for("requeue")
        job.process.terminate()
        assert job.finish().code == -signal.SIGTERM


@pytest.mark.parametrize("source", ["print('customised')", "import not_installed", "raise OSError('broken')"])
def test_an_existing_sitecustomize_runs_as_before(project, source):
    write(project / "site" / "sitecustomize.py", source)
    script = write(project / "train.py", f"import sys; print(sys.modules.get('sitecustomize'))\n{HAS_OLD_PATHS}")
    env = {"PYTHONPATH": str(project / "site")}
    expected, actual = execute([sys.executable, script], project, env=env), run(script, cwd=project, env=env)
    assert actual.stdout.endswith(expected.stdout.replace("False", "True"))
    # Once for the command itself, and once for the script.
    before, _, after = actual.stderr.partition("fabric-compat: ")
    assert before == after.partition("\n")[2] == expected.stderr


def test_a_child_that_cannot_import_our_package_stops_instead_of_running_without_it(project):
    write(project / "broken" / "fabric_compat" / "__init__.py", "import not_installed")
    source = """
        import os, subprocess, sys
        path = os.environ["PYTHONPATH"] + os.pathsep + "broken"
        child = subprocess.run([sys.executable, "-c", "print('it ran')"], env={**os.environ, "PYTHONPATH": path})
        sys.exit(child.returncode)
    """
    finished = run(write(project / "train.py", source), cwd=project, env={"PYTHONPATH": None})
    assert (finished.code, finished.stdout) == (1, "")
    assert "No module named 'not_installed'" in finished.stderr
    assert "fabric-compat: could not start" in finished.stderr


def test_a_child_with_another_interpreter_is_left_alone(project):
    venv.create(project / "other", symlinks=True)
    child = [str(project / "other" / "bin" / "python"), "-c", f"import sys; print(sys.path); {HAS_OLD_PATHS}"]
    write(project / "train.py", f"import subprocess; subprocess.run({child!r}, check=True)")
    assert same_as_python("train.py", cwd=project, env={"PYTHONPATH": None}).stdout.endswith("False\n")


@pytest.mark.parametrize("words", [["code/train.py"], ["code"], ["-m", "code_module"]], ids=" ".join)
def test_pins_are_found_from_the_script(project, words):
    for name in ("code/train.py", "code/__main__.py", "code_module.py"):
        write(project / name, "")
    write(project / "code" / "requirements.txt", "pytorch-lightning==1.5.10")
    write(project / "requirements.txt", "pytorch-lightning==1.7.7")
    assert f"Lightning {'1.7' if '-m' in words else '1.5'} behaviour" in run(*words, cwd=project).stderr


def test_under_a_cluster_launcher_only_rank_zero_announces(project):
    finished = run(write(project / "train.py", HAS_OLD_PATHS), cwd=project, env={"SLURM_PROCID": "1"})
    assert (finished.stdout, finished.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("trian.py", "There is no script 'trian.py'. Did you mean 'train.py'?"),
        ("train", "Did you mean 'train.py'?"),
        ("python_train.py", "Did you mean 'train.py'?"),
        ("package/sub/module", "For a module, use -m."),
        ("python3 train.py", "Leave the interpreter out"),
        ("", "Missing argument"),
        ("--acelerator cpu train.py", "--accelerator"),
        ("--accelerator cdua train.py", "Did you mean 'cuda'?"),
        ("--strategy ddp-spawn train.py", "Did you mean 'ddp_spawn'?"),
        ("--strategy horovod train.py", 'The nearest is strategy="ddp"'),
        ("--precision bfloat16 train.py", "Did you mean 'bf16'?"),
        ("--devices 0 train.py", "leaves nothing to run on"),
        ("--devices 1,1 train.py", "each index once"),
        ("--num-nodes 1.5 train.py", "whole number of machines"),
        ("--lightning 0.9 train.py", "Choose from 1.0"),
    ],
)
def test_errors_are_short_and_come_before_the_script(project, words, cause):
    for name in ("train", *(f"data_{number}" for number in range(25))):
        write(project / f"{name}.py", "print('started')")
    finished = run(*words.split(), cwd=project)
    assert (finished.code, finished.stdout) == (2, "")
    assert cause in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


def test_missing_hardware_is_named_with_the_way_out(project):
    source = """
        from pytorch_lightning.lite import LightningLite
        LightningLite(gpus=1)
    """
    finished = run(write(project / "train.py", source), cwd=project, env={"CUDA_VISIBLE_DEVICES": ""})
    assert finished.code == 1
    assert "this machine has no such GPU" in finished.stderr.splitlines()[-1]
    assert "fabric-compat run --accelerator cpu" in finished.stderr.splitlines()[-1]


WRITTEN_FOR_GPUS = """
    import json, torch
    import pytorch_lightning as pl
    from pytorch_lightning.lite import LightningLite

    class Program(LightningLite):
        def run(self):
            model = self.setup(torch.nn.Linear(1, 1).cuda()).cuda()
            output = model(torch.ones(1).cuda(0, non_blocking=True))
            return [str(output.device), str(pl.LightningModule().cuda().device)]

    def facts(**arguments):
        strategy = Program(**arguments)._strategy
        start = getattr(strategy, "_start_method", None)
        devices = getattr(strategy, "parallel_devices", None) or [strategy.root_device]
        return [list(map(str, devices)), start, strategy.precision.precision, getattr(strategy, "num_nodes", 1)]

    print("RESULT", json.dumps({
        "list": facts(accelerator="gpu", devices=[0, 2, 5], strategy="ddp", precision=16),
        "gpus": facts(gpus="4,7"),
        "all": facts(gpus=-1),
        "objects": facts(
            strategy=pl.strategies.DDPStrategy(parallel_devices=[torch.device("cuda", 1)]),
            plugins=pl.plugins.NativeMixedPrecisionPlugin(16, "cuda"),
        ),
        **({} if facts()[1] else {"cuda": Program(accelerator="gpu", devices=1).run()}),
    }))
"""


def test_accelerator_cpu_moves_a_program_written_for_gpus(project):
    finished = run("--accelerator", "cpu", write(project / "train.py", WRITTEN_FOR_GPUS), cwd=project)
    assert finished.result == {
        "list": [["cpu"] * 3, "popen", "32-true", 1],
        "gpus": [["cpu"] * 2, "spawn", "32-true", 1],
        "all": [["cpu"], None, "32-true", 1],
        "objects": [["cpu"], "popen", "32-true", 1],
        "cuda": ["cpu", "cpu"],
    }
    assert "train.py:8: LiteDeprecationWarning: FC302 `.cuda()` stays on the CPU" in finished.stderr


def test_the_five_overrides_replace_flags_and_objects(project):
    options = ["--accelerator=cpu", "--devices=4", "--strategy=ddp_fork", "--precision=64", "--num-nodes=3"]
    results = run(*options, write(project / "train.py", WRITTEN_FOR_GPUS), cwd=project).result
    assert list(results.values()) == [[["cpu"] * 4, "fork", "64-true", 3]] * 4


REPORTING = """
    import json, os, torch
    from pytorch_lightning.lite import LightningLite

    def settings():
        # Imported here, so that a forked process has to find it too.
        from lightning_lite.utilities.seed import seed_everything
        from fabric_compat.config.settings import checkpoints_are_trusted
        from fabric_compat.config.releases import choose_release

        return [choose_release().release.name, str(torch.ones(1).cuda().device), checkpoints_are_trusted()]

    def in_worker(batch):
        return settings()

    class Program(LightningLite):
        def run(self):
            model = self.setup(torch.nn.Linear(1, 1))
            report = [self.global_rank, self.world_size, next(iter(model.state_dict())), settings()]
            os.write(1, f"RESULT {json.dumps(report)}\\n".encode())
"""
SETTINGS = ["1.7", "cpu", True]
TWO_RANKS = [[rank, 2, "_forward_module.module.weight", SETTINGS] for rank in (0, 1)]


def run_reporting(project, main, *words):
    """The release comes from a pin, which no child reads, and everything else from the options."""
    write(project / "requirements.txt", "pytorch-lightning==1.7.7")
    write(project / "reporting.py", REPORTING)
    write(project / "train.py", main)
    finished = run("--accelerator", "cpu", "--devices", "2", "--trust-checkpoints", *words, cwd=project)
    assert finished.stderr.count("fabric-compat: Lightning 1.7") == 1
    return sorted(finished.results)


@pytest.mark.parametrize(
    "words",
    [
        pytest.param("ddp train.py", marks=pytest.mark.full),
        "ddp -m train",
        pytest.param("ddp_spawn train.py", marks=pytest.mark.full),
        "ddp_fork train.py",
    ],
)
def test_paths_and_settings_reach_every_rank(project, words):
    main = """
        import os
        from reporting import Program

        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = os.getcwd()
            Program(accelerator="gpu", devices=8).run()
    """
    assert run_reporting(project, main, "--strategy", *words.split()) == TWO_RANKS


@pytest.mark.full
def test_paths_and_settings_reach_spawned_loader_workers(project):
    main = """
        import json
        from reporting import in_worker
        from torch.utils.data import DataLoader

        if __name__ == "__main__":
            loader = DataLoader([0], num_workers=1, collate_fn=in_worker, multiprocessing_context="spawn")
            print("RESULT", json.dumps(next(iter(loader))))
    """
    assert run_reporting(project, main, "train.py") == [SETTINGS]


@pytest.mark.full
def test_paths_and_settings_survive_hydra_s_relaunch(project):
    main = """
        import os, hydra
        from reporting import Program

        @hydra.main(config_path=".", config_name="config", version_base="1.1")
        def main(config):
            assert os.path.basename(os.getcwd()) == "elsewhere"
            Program(**config).run()

        main()
    """
    write(project / "config.yaml", "accelerator: gpu\ndevices: [0, 1, 2]\nstrategy: dp\nhydra: {run: {dir: elsewhere}}")
    assert run_reporting(project, main, "train.py", "strategy=ddp") == TWO_RANKS


def test_install_on_the_first_line_does_the_same(project):
    main = """
        import fabric_compat; fabric_compat.install("1.7", accelerator="cpu", devices=2, trust_checkpoints=True)
        from reporting import Program

        if __name__ == "__main__":
            Program(gpus=8).run()
    """
    write(project / "reporting.py", REPORTING)
    assert sorted(execute([sys.executable, write(project / "train.py", main)], project).results) == TWO_RANKS


LOADING = """
    import argparse, collections, datetime, io, json, pathlib, pickle, numpy, torch
    from fabric_compat import Lite

    class Custom:
        def __repr__(self):
            return "Custom()"

    def loads(value, load, **options):
        torch.save(value, "saved.pt", **options)
        try:
            return repr(load("saved.pt")) == repr(value)
        except pickle.UnpicklingError as error:
            return "refused, with the switch" if "--trust-checkpoints" in str(error) else "refused"

    def load_from_the_middle(path):
        stream = io.BytesIO(b"header" + pathlib.Path(path).read_bytes())
        stream.read(6)
        return torch.load(stream)

    plain = [
        argparse.Namespace(lr=0.1, out=pathlib.Path("runs")), numpy.arange(3.0), numpy.float32(2), numpy.array(["a"]),
        numpy.random.RandomState(0).get_state(), datetime.datetime(2022, 1, 2), datetime.timedelta(1), {1}, range(3),
        collections.OrderedDict(weight=torch.ones(2)),
    ]
    print("RESULT", json.dumps({
        "not loaded": [
            repr(value) for value in plain for protocol in (1, 2, 3, 4, 5)
            if protocol > 1 or isinstance(value, dict) if loads(value, torch.load, pickle_protocol=protocol) is not True
        ],
        "stream": loads(plain, load_from_the_middle, pickle_protocol=4, _use_new_zipfile_serialization=False),
        "protocol 4": loads(Custom(), torch.load, pickle_protocol=4),
        "torch.load": loads(Custom(), torch.load),
        "Lite.load": loads(Custom(), Lite().load),
        "weights_only": loads(Custom(), lambda path: torch.load(path, weights_only=True)),
    }))
"""


@pytest.mark.parametrize(("options", "custom"), [([], "refused, with the switch"), (["--trust-checkpoints"], True)])
def test_plain_data_loads_and_anything_else_needs_trust(project, options, custom):
    result = run(*options, write(project / "train.py", LOADING), cwd=project).result
    assert result == {
        "not loaded": [],
        "stream": True,
        "protocol 4": custom,
        "torch.load": custom,
        "Lite.load": custom,
        "weights_only": "refused",
    }


def test_the_example_prints_what_it_printed_on_lightning_1_6(project):
    shutil.copytree(ROOT / "examples", project / "examples")
    finished = run("examples/train.py", cwd=project)
    assert finished.code == 0, finished.stderr
    lines = finished.stdout.splitlines()
    assert lines.count("world size: 2") == lines.count("saved runs/last.pt") == 1
    losses = [float(line.split()[-1]) for line in lines if line.startswith("epoch")]
    assert losses == pytest.approx([1.3242, 0.9749, 0.5437], abs=2e-4)
    assert (project / "runs" / "last.pt").is_file()
    assert finished.stderr.startswith("fabric-compat: Lightning 1.6 behaviour (pinned by ==1.6.5 in examples/requ")
    assert finished.stderr.count("FC100") == finished.stderr.count("FC101") == 1
