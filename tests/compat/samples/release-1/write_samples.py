"""Write the samples in this folder with the release that introduced their formats, commit 611f68b.

    PYTHONPATH=<that release's src> python write_samples.py
    PYTHONPATH=<that release's src> PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 python write_samples.py xla

The second command needs torch-xla, and belongs under `tests/loopback-only`.

The samples stand for files that users have. Never run this again to overwrite one, and never with other code: a new
format gets a new folder. A sample that exists is left alone. This script uses that release's private names.
"""

import importlib
import json
import os
import pickle
import pickletools
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import sample_program as program
import torch

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.weights import export_hf_safetensors

HERE = Path(__file__).resolve().parent
PACKAGES = ("", ".checkpoint", ".distribution", ".legacy", ".metrics", ".translate", ".weights")


def find(path):
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(f"fabric_compat.{module}"), name)


def make_public_names():
    modules = [importlib.import_module(f"fabric_compat{package}") for package in PACKAGES]
    return {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}


def make_old_names():
    """What an old program gets from its old import paths, and may keep among its hyperparameters."""
    lites = ("Fabric", "StandaloneLite", "LightningLite")
    return {
        **{name: find(f"lite._old_classes.{name}") for name in lites},
        "seed_everything": find("engines._seeding.seed_everything"),
        "LoggerCollection": find("runner._old_helpers.LoggerCollection")([]),
    }


def make_other_errors():
    paths = ("lite._loading.CorruptCheckpoint", "checkpoint._series.DamagedCheckpointError")
    return [find(path)("the message") for path in (*paths, "metrics._passes.UnknownPadding")]


def make_reloaded_ddp_model(scratch):
    class Saving(program.Program):
        def run(self):
            self.save(self.setup(program.make_layer()), scratch / "ddp.pt")
            return self.load(scratch / "ddp.pt")

    model = Saving("cpu", "ddp", 1, release="1.6").run()
    torch.distributed.destroy_process_group()
    return model


def make_lite_that_saved(scratch):
    lite = program.Program("cpu", plugins=[program.WrappingIO()], release="1.9")
    lite.save({}, scratch / "empty.pt")
    return lite


def make_dataset_parts():
    part_of = find("distribution._datasets.part_of")
    return [part_of(list(range(5)), 1, 2), part_of(program.Stream(), 1, 2)]


def make_lite_on_two_cores():
    os.environ["CPU_NUM_DEVICES"] = "2"
    return program.Program("tpu", "xla", 2, release="1.9")


def choose_builders(scratch):
    if sys.argv[1:] == ["xla"]:
        return {
            "lite-xla": make_lite_on_two_cores,
            "lite-xla-single": lambda: program.Program("tpu", devices=1, release="1.9"),
            "model-xla": lambda: program.Program("tpu", devices=1, precision="bf16", release="1.9").setup(
                program.make_layer(), move_to_device=False
            ),
        }
    return {
        **program.BUILDERS,
        "public-names": make_public_names,
        "old-names": make_old_names,
        "other-errors": make_other_errors,
        "dataset-parts": make_dataset_parts,
        "mesh-scaler": lambda: find("distribution._optimizers.MeshScaler")("cpu", init_scale=8.0),
        "lite-wrapping-io": lambda: make_lite_that_saved(scratch),
        "lite-deepspeed": lambda: program.Program("cpu", "deepspeed_stage_2", 2, release="1.9"),
        "model-saved-ddp": lambda: make_reloaded_ddp_model(scratch),
    }


def list_our_globals(path):
    with zipfile.ZipFile(path) as archive:
        data = archive.read(f"{path.stem}/data.pkl")
    names = {argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return sorted(name.replace(" ", ":") for name in names if name.startswith("fabric_compat"))


def opens_without_trust(path):
    try:
        program.Program("cpu", release="2").load(path)
    except pickle.UnpicklingError:
        return False
    return True


def write_pickles(scratch):
    """Write each pickle, and note in `pickles.json` what it names and whether the restricted loader opens it."""
    index_file = HERE / "pickles.json"
    index = json.loads(index_file.read_text()) if index_file.exists() else {}
    (HERE / "pickles").mkdir(exist_ok=True)
    for name, build in choose_builders(scratch).items():
        if not (path := HERE / "pickles" / f"{name}.pt").exists():
            with mock.patch.dict(os.environ):
                torch.save(build(), path)
            index[name] = {"opens_without_trust": opens_without_trust(path), "globals": list_our_globals(path)}
            index_file.write_text(json.dumps(index, indent=1, sort_keys=True) + "\n")


def write_folders(scratch):
    writers = {
        "training": lambda folder: program.Training("cpu").run(folder, seed=0),
        "values": lambda folder: Checkpoint(folder).save(program.make_plain_values()),
        "workers": lambda folder: program.read_with_workers(folder, seed=0),
        "hosts": lambda folder: program.save_on_two_hosts(folder / "run"),
        "converted": lambda folder: program.convert_weights(scratch / "source", folder),
        "exported": lambda folder: export_hf_safetensors(HERE / "converted", folder),
        "mesh": lambda folder: subprocess.run([sys.executable, program.__file__, folder], check=True),
    }
    for name, write in writers.items():
        if not (HERE / name).exists():
            write(HERE / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        if not sys.argv[1:]:
            write_folders(Path(temporary))
        write_pickles(Path(temporary))
