"""The old import paths. They cannot be taken back, so every check runs in another process, many to a launch."""

import json
import sys
import textwrap

import pytest

from fabric_compat.legacy.paths import TRAINER_TO_FABRIC
from support import execute

HARNESS = """
import json, sys, traceback

def raises(kind, source):
    try:
        exec(source, {"install": fabric_compat.install})
    except kind as error:
        return str(error)
    raise AssertionError(f"{source} raised nothing")

import fabric_compat

job, outcomes = json.load(sys.stdin), {}
exec(job["start"], {"fabric_compat": fabric_compat})
for name, source in job["checks"].items():
    fabric_compat.install("1.8")
    try:
        exec(source, {"install": fabric_compat.install, "raises": raises})
        outcomes[name] = "passed"
    except Exception:
        outcomes[name] = traceback.format_exc()
print("RESULT", json.dumps(outcomes))
"""
STARTS = {
    "install first": "fabric_compat.install()",
    "Lightning first": "import lightning, pytorch_lightning, lightning_fabric; fabric_compat.install()",
}

TABLES = {
    "every provided name": """
        from importlib import import_module
        from fabric_compat.legacy.paths import old_modules, resolve

        for module, names in old_modules().items():
            import_module(module)
            for name, target in names.items():
                if name == "*":
                    own = {k: v for k, v in vars(import_module(target)).items() if callable(v) and k not in names}
                    assert own, target
                    assert all(getattr(import_module(module), k) is v for k, v in own.items()), module
                    continue
                scope = {}
                exec(f"from {module} import {name} as imported; import {module}; read = {module}.{name}", scope)
                assert scope["imported"] is scope["read"] is resolve(target) is not None, (module, name)
    """,
    "every module by attribute": """
        from functools import reduce
        from importlib import import_module
        from fabric_compat.legacy.paths import old_modules

        for module in old_modules():
            package, *rest = module.split(".")
            assert reduce(getattr, rest, import_module(package)) is import_module(module), module
    """,
    "every star import": """
        from fabric_compat.legacy.paths import old_modules

        for module, names in old_modules().items():
            scope = {}
            exec(f"from {module} import *", scope)
            missing = {name for name in names if name[0] not in "_*"} - set(scope)
            assert not missing, (module, missing)
    """,
    "every removed name": """
        from importlib import import_module
        from fabric_compat.legacy.removed import REMOVED, explain_removal

        for path in REMOVED:
            module, _, name = path.rpartition(".")
            if not module or hasattr(import_module(module), "__path__"):
                assert raises(ImportError, f"import {path}") == explain_removal(path), path
            if module:
                assert raises(ImportError, f"from {module} import {name}") == explain_removal(path), path
                assert raises(AttributeError, f"import {module}; {path}") == explain_removal(path), path
                assert not hasattr(import_module(module), name), path
    """,
}

# `TRAINER`, `FABRIC` and `MIRROR` stand for the packages of one copy of Lightning.
IN_EACH_COPY = {
    "modules by attribute before any import of them": """
        import TRAINER as pl

        assert pl.lite.wrappers._LiteModule.__name__ == "_LiteModule"
        assert pl.core.lightning.LightningModule is pl.LightningModule
        assert pl.accelerators.tpu.TPUAccelerator is fabric_compat.legacy.TPUAccelerator
        assert pl.plugins.precision.precision_plugin.PrecisionPlugin is pl.plugins.PrecisionPlugin
    """,
    "the mirror of 1.8": """
        import FABRIC, MIRROR
        from MIRROR.plugins.environments.slurm import SLURMEnvironment
        from MIRROR.utilities.rank_zero import rank_zero_only
        from TRAINER.lite import LightningLite

        assert SLURMEnvironment is FABRIC.plugins.environments.SLURMEnvironment
        assert rank_zero_only is FABRIC.utilities.rank_zero_only
        assert MIRROR.strategies.ddp.DDPStrategy is FABRIC.strategies.DDPStrategy
        assert MIRROR.strategies.ddp.__name__ == "MIRROR.strategies.ddp"
        assert MIRROR.__version__ == FABRIC.__version__
        assert issubclass(LightningLite, MIRROR.LightningLite) and issubclass(MIRROR.LightningLite, fabric_compat.Lite)
        assert "NativeMixedPrecision" in dir(MIRROR.plugins) and not hasattr(FABRIC.plugins, "NativeMixedPrecision")
    """,
    "star imports keep today's names and bring no strays": """
        from TRAINER.plugins import *
        from TRAINER.utilities.seed import *
        from MIRROR import *

        assert DDPPlugin and TorchCheckpointIO and isolate_rng and reset_seed and LightningLite
        assert "logging" not in globals() and "strategies" not in globals()
    """,
    "names that never existed fail as usual": """
        from importlib.util import find_spec

        for package in ("TRAINER", "TRAINER.lite", "MIRROR", "MIRROR.utilities"):
            assert raises(ModuleNotFoundError, f"import {package}.nothing") == f"No module named '{package}.nothing'"
            assert "cannot import name 'nothing'" in raises(ImportError, f"from {package} import nothing")
            assert "no attribute 'nothing'" in raises(AttributeError, f"import {package}; {package}.nothing")
        assert find_spec("TRAINER.lite") and not find_spec("TRAINER.loops.base") and not find_spec("lightning.app")
    """,
    "a name below a removed module": """
        assert "`TRAINER.loops.base` was removed" in raises(ImportError, "from TRAINER.loops.base import Loop")
    """,
    "Fabric is rebound under 1.9 only": """
        import FABRIC

        stock = vars(FABRIC)["Fabric"]
        for release in ("1.5", "1.8", "default", "2"):
            install(release)
            assert FABRIC.Fabric is stock and FABRIC.wrappers._FabricModule.__module__ == "FABRIC.wrappers"
        install("1.9")
        from FABRIC.fabric import Fabric
        from FABRIC.wrappers import _FabricModule
        from TRAINER.lite.wrappers import _LiteModule

        assert issubclass(Fabric, fabric_compat.Lite) and FABRIC.Fabric is getattr(FABRIC, "Fabric") is Fabric
        assert _FabricModule is _LiteModule and vars(FABRIC)["Fabric"] is stock
    """,
    "seeding and TPU classes are rebound except under 2": """
        import TRAINER as pl

        for release, package in (("1.5", "fabric_compat"), ("default", "fabric_compat"), ("2", "lightning")):
            install(release)
            assert package in pl.seed_everything.__module__ and package in pl.strategies.SingleTPUStrategy.__module__
    """,
    "a program's own replacement is not rebound": """
        from unittest import mock
        import TRAINER as pl

        with mock.patch.object(pl, "seed_everything", print):
            assert pl.seed_everything is print
    """,
    "Lightning's own objects can be pickled while their names are rebound": """
        import pickle
        from multiprocessing.reduction import ForkingPickler
        import FABRIC

        install("1.9")
        for stock in (vars(FABRIC.utilities.seed)["pl_worker_init_function"], vars(FABRIC)["Fabric"]):
            assert pickle.loads(pickle.dumps(stock)) is pickle.loads(ForkingPickler.dumps(stock)) is stock
    """,
    "precision classes take old and new spellings": """
        import FABRIC, TRAINER as pl

        for mixed in (FABRIC.plugins.MixedPrecision, pl.plugins.MixedPrecision, pl.plugins.MixedPrecisionPlugin):
            assert mixed("bf16", "cpu").precision == "bf16-mixed"
            assert mixed(precision="bf16-mixed", device="cpu").precision == "bf16-mixed"
            assert mixed(16, "cpu").precision == "16-mixed"
        assert "precision" in raises(ValueError, "import FABRIC; FABRIC.plugins.MixedPrecision(8, 'cpu')").lower()
        for deepspeed in (FABRIC.plugins.DeepSpeedPrecision, pl.plugins.DeepSpeedPrecisionPlugin):
            plugin = deepspeed(16, "apex", amp_level="O2")
            assert (plugin.precision, plugin.amp_type, plugin.amp_level) == ("16-mixed", "apex", "O2")
            assert deepspeed("32-true").precision == "32-true"
        fsdp = FABRIC.plugins.FSDPPrecision
        for plugin in (fsdp("bf16", "cuda", None), fsdp("bf16", device="cuda"), fsdp("bf16-mixed", None)):
            assert (plugin.precision, plugin.scaler) == ("bf16-mixed", None)
    """,
    "FSDP takes the order of 1.9 under 1.9": """
        from datetime import timedelta
        from FABRIC.plugins import TorchCheckpointIO
        from FABRIC.strategies import FSDPStrategy

        today = FSDPStrategy(None, None, None, None, "gloo", timedelta(1))
        install("1.9")
        then = FSDPStrategy(None, None, None, TorchCheckpointIO(), None, "gloo", timedelta(1), True)
        assert then.process_group_backend == today.process_group_backend == "gloo"
        assert then.cpu_offload.offload_params and "checkpoint_io" not in then._fsdp_kwargs
    """,
    "accelerators take the arguments of 1.5": """
        from TRAINER.accelerators import CPUAccelerator
        from TRAINER.plugins import DDPPlugin, PrecisionPlugin

        precision, strategy = PrecisionPlugin(), DDPPlugin()
        for each in (CPUAccelerator(precision, strategy), CPUAccelerator(precision, training_type_plugin=strategy)):
            assert each.precision_plugin is precision and each.training_type_plugin is strategy
        assert vars(CPUAccelerator()) == {}
    """,
    "cluster environments take the methods of 1.5": """
        from TRAINER.plugins.environments.lightning_environment import LightningEnvironment

        class Shifted(LightningEnvironment):
            def master_port(self):
                return super().master_port() + 1

        environment = Shifted()
        environment._main_port = 1000
        assert environment.main_port == 1001 and environment.master_address() == environment.main_address
    """,
    "isinstance": """
        import TRAINER as pl
        from TRAINER.accelerators import Accelerator, GPUAccelerator
        from TRAINER.plugins import DDPPlugin, DDPSpawnPlugin, SingleDevicePlugin, TrainingTypePlugin
        from TRAINER.strategies import DDPStrategy, DeepSpeedStrategy, ParallelStrategy, Strategy

        assert all(isinstance(DDPPlugin(), cls) for cls in (DDPStrategy, ParallelStrategy, Strategy))
        assert isinstance(GPUAccelerator(), Accelerator) and not isinstance(DDPPlugin(), DeepSpeedStrategy)
        assert not isinstance(DDPSpawnPlugin(), DDPStrategy)

        class Program(pl.lite.LightningLite):
            def run(self):
                pass

        ddp, spawn, single = (Program(strategy=name)._strategy for name in ("ddp", "ddp_spawn", None))
        assert all(isinstance(ddp, cls) for cls in (DDPPlugin, DDPStrategy, TrainingTypePlugin, Strategy))
        assert isinstance(spawn, DDPSpawnPlugin) and not isinstance(ddp, (DDPSpawnPlugin, DeepSpeedStrategy))
        assert isinstance(single, SingleDevicePlugin) and not isinstance(single, (DDPStrategy, ParallelStrategy))

        class Mine(DDPStrategy):
            pass

        assert not isinstance(ddp, Mine)
    """,
    "helpers behave as they did": """
        import io, torch
        from argparse import Namespace
        from TRAINER.utilities import _module_available, flatten_dict
        from TRAINER.utilities.apply_func import apply_to_collection, move_data_to_device
        from TRAINER.utilities.cloud_io import atomic_save, get_filesystem, load
        from TRAINER.utilities.device_parser import parse_gpu_ids
        from TRAINER.utilities.distributed import distributed_available, sync_ddp_if_available

        assert flatten_dict({"a": {"b": 1, "c": {"d": 2}}, "e": 3}) == {"b": 1, "d": 2, "e": 3}
        assert apply_to_collection({"a": [1, "x"]}, int, lambda n: n + 1) == {"a": [2, "x"]}
        assert move_data_to_device([torch.ones(1)], "meta")[0].is_meta
        assert not distributed_available() and sync_ddp_if_available(torch.ones(1)) == 1
        assert _module_available("json") and not _module_available("lightning.app")
        assert parse_gpu_ids(None) is parse_gpu_ids(0) is None
        too_many = "import TRAINER as pl; pl.utilities.device_parser.parse_gpu_ids([99])"
        assert "your machine only has" in raises(Exception, too_many)
        atomic_save(Namespace(lr=1), "saved.pt")
        with get_filesystem("saved.pt").open("saved.pt") as file:
            assert load("saved.pt") == load(io.BytesIO(file.read())) == Namespace(lr=1)
    """,
    "loggers behave as they did": """
        from TRAINER.loggers import LightningLoggerBase, LoggerCollection
        from TRAINER.loggers.base import rank_zero_experiment

        class Listing(LightningLoggerBase):
            name, version = "list", 3
            experiment = property(rank_zero_experiment(lambda self: self.rows))

            def __init__(self):
                super().__init__()
                self.rows = []

            def log_metrics(self, metrics, step=None):
                self.rows.append((metrics, step))

            log_hyperparams = log_metrics

        both = LoggerCollection([Listing(), Listing()])
        both.log_metrics({"loss": 1}, step=2)
        both.finalize("success")
        assert both.experiment == [[({"loss": 1}, 2)]] * 2 and (both.name, both.version) == ("list", "3")
        assert len(list(both)) == 2 and isinstance(both, LightningLoggerBase)
    """,
    "the Trainer still trains": """
        import torch, TRAINER as pl

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                return (self.weight - batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.25)

        for release in ("default", "1.9", "2"):
            install(release)
            pl.seed_everything(1, workers=True)
            trainer = pl.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=2, logger=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1)))
            assert Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).weight == 0.75
    """,
}

INSTALLING = {
    "installing again changes nothing": """
        import os, sys
        from lightning.fabric.plugins import MixedPrecision

        def state():
            return list(sys.meta_path), os.environ["PYTHONPATH"], MixedPrecision.__init__

        before = state()
        install()
        assert state() == before and os.environ["FABRIC_COMPAT_LIGHTNING"] == "1.8"
    """,
    "a bad argument changes nothing": """
        import os

        before = dict(os.environ)
        assert "Did you mean 'cpu'?" in raises(ValueError, "install('1.5', accelerator='cpuu')")
        assert "Choose from 1.0" in raises(ValueError, "install('0.9', devices=2)")
        assert dict(os.environ) == before
    """,
    "children get the paths": """
        import subprocess, sys

        source = "import importlib.util as u; assert u.find_spec('lightning_lite')"
        assert subprocess.run([sys.executable, "-c", source]).returncode == 0
    """,
    "modules keep their own loader and survive a reload": """
        import importlib, inspect, pickle, torch, lightning, pytorch_lightning.utilities.seed as seed

        assert type(torch.__loader__) is type(lightning.__spec__.loader) is importlib.machinery.SourceFileLoader
        assert "def isolate_rng" in inspect.getsource(seed) and pickle.loads(pickle.dumps(seed)) is seed
        assert importlib.reload(seed).seed_everything(3) == 3
    """,
    "a later choice of hardware takes .cuda() back": """
        import torch, lightning

        tensor, model = torch.ones(1), lightning.LightningModule()
        install(accelerator="cpu")
        assert tensor.cuda() is tensor and model.cuda() is model
        install(accelerator="auto")
        if not torch.cuda.is_available():
            assert raises(Exception, "import torch; torch.ones(1).cuda()")
    """,
}


def in_copy(source, trainer, fabric, mirror):
    return source.replace("TRAINER", trainer).replace("FABRIC", fabric).replace("MIRROR", mirror)


CHECKS = {
    **{
        f"{name} in {trainer}": in_copy(source, trainer, fabric, mirror)
        for (trainer, fabric), mirror in zip(
            TRAINER_TO_FABRIC.items(), ("lightning_lite", "lightning.lite"), strict=True
        )
        for name, source in IN_EACH_COPY.items()
    },
    **TABLES,
    **INSTALLING,
}


@pytest.fixture(scope="module", params=STARTS)
def outcomes(request, tmp_path_factory):
    checks = {name: f"import fabric_compat\n{textwrap.dedent(source)}" for name, source in CHECKS.items()}
    job = json.dumps({"start": STARTS[request.param], "checks": checks})
    return execute([sys.executable, "-c", HARNESS], tmp_path_factory.mktemp("paths"), stdin=job).result


@pytest.mark.parametrize("name", CHECKS)
def test_after_install(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


def test_importing_us_patches_nothing_and_only_lite_needs_torch(tmp_path):
    source = """
        import importlib.util, json, os, sys, types

        before = list(sys.meta_path), dict(os.environ)
        import fabric_compat
        from fabric_compat import LiteDeprecationWarning, install, legacy, translate

        facts = {"no torch": "torch" not in sys.modules, "same state": (sys.meta_path, dict(os.environ)) == before}
        import lightning, pytorch_lightning, torch

        stock = lambda: (torch.Tensor.cuda, lightning.fabric.plugins.MixedPrecision.__init__, lightning.Fabric)
        before = stock(), set(torch.serialization.get_safe_globals())
        fabric_compat.Lite(accelerator="cpu")
        facts["same classes"] = (stock(), set(torch.serialization.get_safe_globals())) == before
        facts["plain modules"] = type(lightning) is type(pytorch_lightning.plugins) is types.ModuleType
        facts["no old paths"] = not any(map(importlib.util.find_spec, ["pytorch_lightning.lite", "lightning_lite"]))
        print("RESULT", json.dumps(facts))
    """
    facts = execute([sys.executable, "-c", textwrap.dedent(source)], tmp_path).result
    assert all(facts.values()), facts


def test_install_does_not_import_torch(tmp_path):
    source = "import sys, fabric_compat; fabric_compat.install('1.6', accelerator='cpu'); print('torch' in sys.modules)"
    assert execute([sys.executable, "-c", source], tmp_path).stdout == "False\n"
