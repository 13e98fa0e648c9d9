"""What `migrate` follows and what it leaves alone. `test_rules.py` has one example of each rule."""

import itertools
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.config.releases import RELEASES
from fabric_compat.migrate.helpers.needs import HelperNeeds
from fabric_compat.migrate.helpers.rendering import format_module, render_helpers
from fabric_compat.translate import translate
from support import write
from support.migrating import command, tidy

IMPORT = "from pytorch_lightning.lite import LightningLite\n"
DDP = 'accelerator="cpu", strategy="ddp", devices=2'


@pytest.fixture
def project(tmp_path):
    """Migrates files that are given by their stems, and returns them. A second run must change nothing."""

    def migrate(release="1.8", options=(), **sources):
        paths = {
            name: write(tmp_path / f"{name.replace('__', '/', 1)}.py", tidy(text)) for name, text in sources.items()
        }
        runs = []
        for _ in range(2):
            result = command("migrate", "--write", "--lightning", release, *options, tmp_path)
            assert result.exit_code < 2, result.output
            runs.append({name: path.read_text() for name, path in paths.items()})
        assert runs[0] == runs[1]
        return runs[0]

    return migrate


@pytest.fixture
def migrated(project):
    return lambda source, *args: project(*args, train=source)["train"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("from pytorch_lightning.lite import LightningLite as L\nL.x", "from lightning.fabric import Fabric as L\nL.x"),
        ("from pytorch_lightning.lite import *\nLightningLite.x", "from lightning.fabric import Fabric\nFabric.x"),
        ("from pytorch_lightning import lite\nlite.LightningLite.x", "from lightning.fabric import Fabric\nFabric.x"),
        ("import lightning_lite\nlightning_lite.LightningLite.x", "from lightning.fabric import Fabric\nFabric.x"),
        ("import lightning as L\nL.LightningLite.x", "from lightning.fabric import Fabric\nFabric.x"),
        ("import lightning.lite.lite as l\nl.LightningLite.x", "from lightning.fabric import Fabric\nFabric.x"),
        (
            "import pytorch_lightning.lite\npytorch_lightning.lite.LightningLite, pytorch_lightning.Callback",
            "import pytorch_lightning\nfrom lightning.fabric import Fabric\nFabric, pytorch_lightning.Callback",
        ),
        (
            f"{IMPORT}def f(a: 'Optional[LightningLite]'): ...",
            "from lightning.fabric import Fabric\ndef f(a: 'Optional[Fabric]'): ...",
        ),
        (
            f"{IMPORT}Fabric = 1\nLightningLite.x",
            "from lightning.fabric import Fabric as LightningFabric\nFabric = 1\nLightningFabric.x",
        ),
        (
            f"try: {IMPORT}except ImportError: LightningLite = None\nLightningLite.x",
            "try: from lightning.fabric import Fabric as LightningLite\nexcept ImportError: LightningLite = None\n"
            "LightningLite.x",
        ),
        (
            f"def f():\n\t# why\n\timport os; {IMPORT}\treturn LightningLite",
            "def f():\n\t# why\n\timport os; from lightning.fabric import Fabric\n\treturn Fabric",
        ),
        (
            "from pytorch_lightning.utilities.seed import (\n    isolate_rng,  # kept\n"
            "    reset_seed,\n)\nreset_seed()",
            "from pytorch_lightning.utilities.seed import (\n    isolate_rng,  # kept\n)\n"
            "from lightning_fabric.utilities.seed import reset_seed\nreset_seed()",
        ),
    ],
)
def test_imports_in_every_spelling(migrated, old, new):
    assert migrated(old) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", 'accelerator="cpu"'),
        ('"cpu", "ddp", 2', DDP),
        ("gpus=0, devices=None, strategy=None", 'accelerator="cpu"'),
        ('gpus="0,1", strategy="DDP"', 'accelerator="cuda", devices=[0, 1], strategy="ddp"'),
        ('"gpu", "ddp_find_unused_parameters_false", -1', 'accelerator="gpu", strategy="ddp", devices=-1'),
        ('"gpu", "ddp", n, precision=p', 'accelerator="gpu", strategy="ddp", devices=n or "auto", precision=p'),
        ('"gpu"', '**fabric_flags("gpu")'),
        ("gpus=cfg.gpus", "**fabric_flags(gpus=cfg.gpus)"),
        ("*flags", "**fabric_flags(*flags)"),
        (
            "\n    gpus=1,  # one\n    strategy=None,\n    precision=16,  # half\n",
            '\n    accelerator="cuda",\n    devices=1,  # one\n    precision="16-mixed",  # half\n',
        ),
    ],
)
def test_constructor_arguments(migrated, old, new):
    assert migrated(f"{IMPORT}LightningLite({old})\n").endswith(f"\nFabric({new})\n")


def test_a_base_class_and_callers_in_other_files(project):
    files = project(
        pkg____init__="from .base import Base",
        pkg__base=IMPORT + "class Base(LightningLite):\n    def __init__(self, n):\n        super().__init__(gpus=1)\n",
        pkg__io="def keep(owner, state):\n    owner.save(state, 'a.pt')\ndef other(owner):\n    owner.save(1, 'b')\n",
        train="""
            from pkg import Base, io

            class Holder:
                def __init__(self, engine):
                    self.engine = engine

                def resume(self):
                    return self.engine.load("a.pt")

            class Trainer(Base):
                def run(self):
                    io.keep(self, Holder(self).resume())

            Trainer(3).run()
        """,
    )
    assert 'super().__init__(accelerator="cuda", devices=1)' in files["pkg__base"]
    assert "    save_on_rank_zero(owner, state, 'a.pt')\n" in files["pkg__io"]
    assert "    owner.save(1, 'b')\n" in files["pkg__io"]
    assert 'self.engine.load("a.pt", weights_only=False)' in files["train"]
    assert "Trainer(3).run()" in files["train"]


def test_one_file_is_migrated_with_the_rest_of_its_project_in_view(tmp_path):
    base = write(tmp_path / "base.py", f"{IMPORT}class Base(LightningLite): ...\n")
    train = write(tmp_path / "train.py", "from base import Base\nBase(gpus=1)\n")
    command("migrate", "--write", train)
    assert train.read_text().endswith('Base(accelerator="cuda", devices=1)\n')
    assert base.read_text().startswith(IMPORT)


def test_a_name_that_other_files_import_is_kept(project):
    files = project(compat=IMPORT, train="from compat import LightningLite\nLightningLite(gpus=1)\n")
    assert files["compat"] == "from lightning.fabric import Fabric as LightningLite\n"
    assert files["train"].endswith('LightningLite(accelerator="cuda", devices=1)\n')


@pytest.mark.parametrize("annotation", ["LightningLite", '"LightningLite"', "LightningLite | None", "Optional[Own]"])
def test_an_annotated_parameter_is_followed(migrated, annotation):
    source = f"{IMPORT}class Own(LightningLite): ...\ndef keep(x: {annotation}):\n    x.load(filepath='a')\nOwn()\n"
    assert "load(path='a', weights_only=False)" in migrated(source).replace(
        "strategy.checkpoint_io.load_checkpoint", "load"
    )


def test_look_alikes_are_left_alone(migrated):
    rest = tidy("""
        class Store:
            logger = None

            def save(self, content, filepath): ...

            def setup(self, model=None): ...

        store = Store()
        store.save({}, "a.pt")
        both = store.setup(model=store.logger)
        numpy.save("a.npy", both)
        processor.load("a.json")
        both.module.module.generate()
    """)
    assert migrated(f"{IMPORT}LightningLite({DDP})\n{rest}", "1.6").endswith(rest)


def test_an_override_of_save_keeps_its_callers(migrated):
    result = migrated(f"""
        {IMPORT}
        class Trainer(LightningLite):
            def save(self, content, name):
                super().save(content, name + ".pt")

            def run(self):
                self.save(1, "a")

        Trainer({DDP}).run()
    """)
    assert 'save_on_rank_zero(self, content, name + ".pt")' in result
    assert 'self.save(1, "a")' in result


@pytest.mark.parametrize(
    "body",
    [
        "if self.global_rank == 0:\n            {}",
        "if loss < best:\n            {}",
        "if self.local_rank:\n            return\n        {}",
        "for each in x:\n            if main:\n                continue\n            {}",
        "self.is_global_zero and {}",
        "for name in names[self.global_rank :: 2]:\n            {}",
        "for name in share:\n            {}",
        "if self.local_rank:\n            sys.exit()\n        {}",
        "try:\n            f()\n        except OSError:\n            {}",
        "if first:\n            self.keep()\n    def keep(self):\n        {}",
        "self.keep()\n    @rank_zero_only\n    def keep(self):\n        {}",
        "pass\n    def called_from_elsewhere(self):\n        {}",
    ],
)
@pytest.mark.parametrize("call", ["self.save({'a': 1}, 'a.pt')", "self.load('a.pt')"])
def test_what_some_ranks_may_skip_is_never_collective(migrated, body, call):
    source = f"{IMPORT}class T(LightningLite):\n    def run(self):\n        {body.format(call)}\nT({DDP}).run()\n"
    result = migrated(source)
    assert "self.save(" not in result
    assert "self.load(" not in result
    assert "checkpoint_io" in result


def test_a_rank_test_counts_on_one_device_too(migrated):
    source = f"{IMPORT}lite = LightningLite()\nif lite.is_global_zero:\n    lite.save({{}}, 'a.pt')\n"
    assert "save_on_rank_zero(lite, {}, 'a.pt')" in migrated(source)


def test_fabric_of_1_9_is_swapped_once_and_later_fabric_never(migrated):
    source = 'from lightning.fabric import Fabric\nfabric = Fabric(accelerator="cpu")\nfabric.save({"a": 1}, "a.pt")\n'
    assert migrated(source, "1.9").endswith('fabric.save(path="a.pt", state={"a": 1})\n')
    assert migrated(source, "default") == source


def test_a_program_on_our_lite_leaves_us_altogether(migrated):
    old = f"{IMPORT}from pytorch_lightning.lite.wrappers import _LiteModule\n"
    old += "class T(LightningLite):\n    x: _LiteModule\nT(gpus=1)\n"
    on_lite = migrated(old, "1.6", ["--to", "lite"])
    assert 'fabric_compat.install(release="1.6")' in on_lite
    assert migrated(on_lite, "default") == migrated(old, "1.6")


@pytest.mark.parametrize(
    "source",
    [
        'import lightning as L\nL.Trainer(strategy="ddp", devices=2)\noptimizer.zero_grad()\ntorch.load(x).cuda()\n',
        'from fabric_compat import Lite\nclass T(Lite, release="2"): ...\nT().save({}, "a.pt")\n',
        "# from pytorch_lightning.lite import LightningLite\ntext = '''\n# TODO(FC540): no comment\n'''\n",
    ],
)
def test_code_with_no_legacy_use_is_clean(tmp_path, source):
    result = command("migrate", "--write", write(tmp_path / "new.py", source))
    assert (result.exit_code, result.stdout, (tmp_path / "new.py").read_text()) == (0, "", source)


@pytest.mark.parametrize(
    ("release", "flags", "loader", "is_reported"),
    [
        ("1.6", "", "DataLoader(data, shuffle=True)", False),
        ("1.6", DDP, "DataLoader(data)", True),
        ("1.8", DDP, "DataLoader(data)", False),
        ("1.8", DDP, "DataLoader(data, shuffle=True)", True),
        ("1.8", "**flags", "DataLoader(data, shuffle=True)", True),
        ("1.9", DDP, "DataLoader(data, shuffle=True)", False),
        ("1.9", DDP, "DataLoader(data, batch_sampler=BatchSampler(x))", True),
    ],
)
def test_sample_order_is_reported_only_where_it_can_differ(migrated, release, flags, loader, is_reported):
    source = f"{IMPORT}from torch.utils.data import BatchSampler, DataLoader\n"
    source += f"LightningLite({flags}).setup_dataloaders({loader})\n"
    assert bool(re.search(r"FC540|split_samples", migrated(source, release))) == is_reported


def test_a_trainer_and_a_lite_in_one_file_each_get_their_own_class(migrated):
    result = migrated(f"""
        import pytorch_lightning as pl
        {IMPORT}
        from pytorch_lightning.plugins import DDPPlugin
        LightningLite(accelerator="cpu", strategy=DDPPlugin())
        pl.Trainer(accelerator="cpu", strategy=DDPPlugin())
    """)
    assert "from lightning.fabric.strategies import DDPStrategy\n" in result
    assert "from pytorch_lightning.strategies import DDPStrategy as LightningDDPStrategy\n" in result
    assert 'Fabric(accelerator="cpu", strategy=DDPStrategy())' in result
    assert "strategy=LightningDDPStrategy(find_unused_parameters=True))" in result


class Recorded:
    """Stands in for Fabric on a machine with four GPUs, which is all that the helper asks about."""

    def __init__(self, accelerator, devices, num_nodes):
        self.strategy = self.cluster_environment = self.launcher = self
        self.creates_processes_externally = self.is_interactive_compatible = False
        self.world_size = 1 if accelerator == "tpu" else len(chosen(accelerator, devices))


def chosen(accelerator, devices):
    if devices in ("auto", -1, "-1"):
        return [0] if accelerator == "cpu" else [0, 1, 2, 3]
    text = str(devices).strip("[]")
    return (
        [int(index) for index in text.split(",") if index]
        if "," in text or isinstance(devices, list)
        else list(range(int(text)))
    )


FLAGS = {
    "accelerator": [None, "cpu", "gpu", "tpu"],
    "strategy": [None, "ddp", "DDP_spawn", "ddp_find_unused_parameters_false", "tpu_spawn"],
    "devices": [None, 1, 2, "auto", [1]],
    "num_nodes": [None, 1, 2],
    "precision": [32, 16, "bf16", 64],
    "gpus": [None, 0, "0", 2, -1, "0,1"],
    "tpu_cores": [None, 8, [3], "3,"],
}


@cache
def build_flags_helper(release):
    needs = HelperNeeds(frozenset({"fabric_flags"}), frozenset({*FLAGS, "tpu", "no_strategy"}))
    exec(format_module(render_helpers(needs, RELEASES[release]), RELEASES[release]), scope := {})
    scope["Fabric"] = Recorded
    return scope["fabric_flags"]


@pytest.mark.exhaustive
@settings(derandomize=True, max_examples=1500, deadline=None)
@given(
    st.sampled_from(["1.6", "1.8", "1.9"]),
    st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in FLAGS.items()}),
)
def test_the_flags_helper_agrees_with_the_translation(release, flags):
    is_tpu = flags.get("accelerator") == "tpu" or flags.get("tpu_cores") or flags.get("strategy") == "tpu_spawn"
    wants_gpus = flags.get("gpus") not in (None, 0, "0")
    try:
        expected = translate(**flags, release=release).arguments
    except (TypeError, ValueError):
        return
    is_contradictory = is_tpu and (wants_gpus or flags.get("accelerator") in ("cpu", "gpu"))
    if is_contradictory or (wants_gpus and flags.get("accelerator") == "cpu" and flags["gpus"] != 2):
        return
    found = build_flags_helper(release)(**flags)

    several = len(chosen(expected.accelerator, expected.devices)) > 1 and expected.accelerator != "tpu"
    spawns = expected.strategy == "auto" and several and expected.num_nodes == 1 and release != "1.9"
    assert {found["accelerator"], expected.accelerator} in (
        {expected.accelerator},
        {"gpu", "cuda"},
    )  # Fabric reads both.
    assert found["num_nodes"] == expected.num_nodes
    assert chosen(expected.accelerator, found["devices"]) == chosen(expected.accelerator, expected.devices)
    assert found["strategy"] == ("ddp_spawn" if spawns else expected.strategy)
    # Fabric itself reads 64, and turns 16 into bf16 on the CPU.
    assert (found["precision"], expected.precision) in [
        *((precision, precision) for precision in (None, "16-mixed", "bf16-mixed", "bf16-true")),
        (64, "64-true"),
        *itertools.repeat(("16-mixed", "bf16-mixed"), expected.accelerator == "cpu"),
    ]
